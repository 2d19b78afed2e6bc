"""The agent's copy of Airflow's DAGs and import errors, with a lower bound on the start time of each parse.

Airflow records the time at which a parse ends, on its own clock. A timestamp that is later than a write therefore does
not prove that Airflow read the new content. Only a start time that is later than the write does.

A value named `timestamp` is on Airflow's clock. All other times are on the agent's monotonic clock, and all durations
are in seconds.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from dagagent import paths
from dagagent.airflow.client import PAGE_SIZE, ParseResult, TimedResults
from dagagent.airflow.config import AirflowConfig
from dagagent.airflow.session import DATE_HEADER_LAG
from dagagent.clock import NEVER
from dagagent.paths import DagPath

MAX_CLOCK_SKEW = 5.0
"""The assumed maximum difference between the clocks of Airflow's components, if there is no tighter bound."""
TIMESTAMP_LAG = 0.02
"""The assumed maximum time from Airflow's measurement of a parse's duration to its timestamp."""
MIN_PARSE_GAP = 0.3
"""The minimum time between two parses of one file. Two reads that are further apart may have missed a parse."""
CALIBRATION_TTL = 300.0
"""How long a bound on the DAG processor's clock is valid. In this time, clocks drift by less than `TIMESTAMP_LAG`."""


class ParseObservation(NamedTuple):
    """A DAG or an import error, with bounds on the time of the parse that produced it."""

    result: ParseResult
    path: DagPath | None
    """The file in the dags directory that contains `result.location`, or None if there is no such file."""
    started_after: float
    """A lower bound on the start of the parse."""
    ended_after: float
    """A lower bound on the end of the parse."""
    first_seen_at: float
    """When the first response with this timestamp was received, which is an upper bound on the end of the parse."""
    last_read_at: float
    """When the latest request that returned this result was sent."""
    previous_timestamp: float | None
    """The timestamp of the previous observation with the same key, or None if this is the first."""
    previous_ended_after: float
    """`ended_after` of the previous observation, or `NEVER` unless that had the same path."""
    is_consecutive: bool
    """Whether the reads were too close together for another parse between the previous observation and this one."""
    overlaps_previous: bool = False
    """Whether the parse started before the previous one of its file ended, which requires a second DAG processor."""


class _ClockCalibration(NamedTuple):
    """An upper bound on the DAG processor's clock minus the agent's clock."""

    max_offset: float
    expires_at: float


class AirflowSnapshot:
    """The latest observation of each DAG and import error in Airflow, indexed by key and by path.

    `files` is a live view of the paths in the dags directory. `mount` is the prefix that precedes a path in Airflow's
    locations. It is empty on Airflow 3. On Airflow 2, it is None until it is configured or inferred.
    """

    def __init__(self, files: Container[DagPath], mount: str | None) -> None:
        self.mount = mount
        self.dags: dict[str, ParseObservation] = {}
        """The DAGs by id."""
        self.errors: dict[DagPath, dict[str, ParseObservation]] = {}
        """The import errors by path, and then by Airflow's file name."""
        self.listed_at = NEVER
        """When the first request of the latest DAG listing was sent."""
        self.errors_read_at = NEVER
        """When the first request of the latest listing of import errors was sent."""
        self.api_clock_offset = NEVER
        """An upper bound on the API server's clock minus the agent's clock."""
        self.api_clock_error = DATE_HEADER_LAG
        """The maximum amount by which `api_clock_offset` exceeds the true offset."""
        self.dag_first_seen_at: dict[str, float] = {}
        """When each DAG was first seen, for the DAGs that appeared after the first listing."""
        self.unpaused_dag_ids: set[str] = set()
        """The DAGs that were unpaused in any observation."""
        self._files = files
        self._dags_by_path: defaultdict[DagPath, dict[str, ParseObservation]] = defaultdict(dict)
        self._paths_by_dag_id: defaultdict[str, set[DagPath]] = defaultdict(set)
        self._missing_at: dict[str, float] = {}
        """When a request that did not find the DAG was sent, since the latest listing."""
        self._unpaused_at: dict[str, float] = {}
        self._timestamp_offset = NEVER
        """The largest difference between a timestamp and the time at which it was received."""
        self._calibration: _ClockCalibration | None = None
        self._changed_paths: set[DagPath] = set()

    @property
    def clock_offset(self) -> float:
        """The assumed maximum of Airflow's clock minus the agent's clock.

        This is the API server's offset, unless a timestamp from the future has shown a larger one.
        """
        return max(self.api_clock_offset, self._timestamp_offset)

    @property
    def page_count(self) -> int:
        """The estimated number of requests in a DAG listing."""
        return len(self.dags) // PAGE_SIZE + 1

    def get_last_read_time(self, dag_id: str) -> float:
        """Return when the latest request that covered `dag_id` was sent, whether or not the DAG existed."""
        observation = self.dags.get(dag_id)
        read_at = observation.last_read_at if observation else self._missing_at.get(dag_id, NEVER)
        return max(self.listed_at, read_at)

    def get_observed_dags(self, path: DagPath) -> dict[str, ParseObservation]:
        """Return the latest observation of each DAG id from `path`, even if another file has defined it since."""
        return self._dags_by_path.get(path, {})

    def list_current_dags(self, path: DagPath) -> list[ParseObservation]:
        """Return the DAGs, active or not, that Airflow currently attributes to `path`."""
        observed_dags = self.get_observed_dags(path)
        return [observation for dag_id, observation in observed_dags.items() if self.dags[dag_id] is observation]

    def list_active_dag_ids(self, path: DagPath) -> list[str]:
        """Return the sorted ids of the active DAGs that Airflow currently attributes to `path`."""
        return sorted(dag.result.key for dag in self.list_current_dags(path) if dag.result.is_active)

    def get_source_paths(self, dag_id: str) -> set[DagPath]:
        """Return all paths to which Airflow has attributed `dag_id` in any observation."""
        return self._paths_by_dag_id.get(dag_id, set())

    def get_file_token_source(self, path: DagPath) -> ParseResult | None:
        """Return a result whose file token requests a parse of `path`, or None if there is none."""
        for observation in (*self.get_observed_dags(path).values(), *self.errors.get(path, {}).values()):
            if observation.result.file_token:
                return observation.result
        return None

    def get_any_file_token_source(self) -> ParseResult | None:
        """Return a result whose file token triggers a directory scan on Airflow 3, or None if there is none.

        Airflow also parses the token's file. So prefer a DAG of a deleted file, and then the shortest parse.
        """
        dags = [dag for dag in self.dags.values() if dag.path]
        if dags:
            return min(dags, key=lambda dag: (dag.path in self._files, dag.result.duration or 0)).result
        return next((error.result for error in self._iter_errors() if error.result.file_token), None)

    def pop_changed_paths(self) -> set[DagPath]:
        """Return the paths whose DAGs or import errors have changed since the last call."""
        changed_paths, self._changed_paths = self._changed_paths, set()
        return changed_paths

    def record_unpause(self, dag_id: str, unpaused_at: float) -> None:
        """Record that Airflow confirmed at `unpaused_at` that the agent has unpaused `dag_id`."""
        self._unpaused_at[dag_id] = unpaused_at
        if observation := self.dags.get(dag_id):
            self._store_dag(observation._replace(result=observation.result._replace(is_paused=False)))

    def record_listing(self, pages: list[TimedResults], config: AirflowConfig) -> None:
        """Record `pages`, a complete DAG listing of the Airflow with `config`, and remove the DAGs that it omits."""
        for page in pages:
            self.record_dags(page, config)
        listed_dag_ids = {result.key for page in pages for result in page.results}
        for dag_id in self.dags.keys() - listed_dag_ids:
            self.record_missing_dag(dag_id, pages[0].sent_at)
        self.listed_at = pages[0].sent_at
        self._missing_at.clear()

    def record_dags(self, response: TimedResults, config: AirflowConfig) -> None:
        """Add or update the DAGs in `response`, which comes from the Airflow with `config`."""
        # The DAGs of one parse have the same location and duration. Airflow sets their timestamps one after another,
        # so the earliest timestamp is the end of the parse.
        end_timestamps: dict[tuple[str | None, float | None], float] = {}
        for result in sorted(response.results, key=lambda result: result.timestamp):
            end_timestamps.setdefault((result.location, result.duration), result.timestamp)
        for result in response.results:
            if result.key not in self.dags and self.listed_at > NEVER:
                self.dag_first_seen_at[result.key] = response.received_at
            # A request that overlaps an unpause can return the earlier value, and can return after the unpause.
            if response.sent_at < self._unpaused_at.get(result.key, NEVER):
                result = result._replace(is_paused=False)
            has_duration = result.duration is not None
            observation = self._build_observation(
                result,
                response,
                config,
                end_timestamp=end_timestamps[result.location, result.duration] if has_duration else result.timestamp,
                previous=self.dags.get(result.key),
                previous_read_at=self.get_last_read_time(result.key),
            )
            self._store_dag(observation)

    def record_missing_dag(self, dag_id: str, sent_at: float) -> None:
        """Remove `dag_id`, because a request that was sent at `sent_at` did not find it."""
        self._missing_at[dag_id] = sent_at
        self.dags.pop(dag_id, None)
        self.unpaused_dag_ids.discard(dag_id)
        self._unpaused_at.pop(dag_id, None)
        for path in self._paths_by_dag_id.pop(dag_id, ()):
            del self._dags_by_path[path][dag_id]
            self._changed_paths.add(path)

    def record_errors(self, response: TimedResults, config: AirflowConfig) -> None:
        """Replace the import errors with `response`, a complete listing from the Airflow with `config`.

        An error that a directory scan may have deleted is retained as inactive, because its absence does not show that
        the file was fixed. `compute_progress` disregards it after a successful parse of its source.
        """
        old_errors = {error.result.key: error for error in self._iter_errors()}
        new_errors: dict[str, ParseObservation] = {}
        for result in response.results:
            new_errors[result.key] = self._build_observation(
                result,
                response,
                config,
                end_timestamp=result.timestamp,
                previous=old_errors.get(result.key),
                previous_read_at=self.errors_read_at,
            )
        for key in old_errors.keys() - new_errors.keys():
            error = old_errors[key]
            has_other_name = key != f"{self.mount}{error.path}"
            if has_other_name and error.path in self._files and config.may_hide_errors(str(error.path)):
                new_errors[key] = error._replace(result=error.result._replace(is_active=False))

        self.errors = {}
        for key, error in new_errors.items():
            if error.path:
                self.errors.setdefault(error.path, {})[key] = error
        old_states = {(error.result, error.path) for error in old_errors.values()}
        new_states = {(error.result, error.path) for error in new_errors.values()}
        self._changed_paths |= {path for _, path in old_states ^ new_states if path}
        self.errors_read_at = response.sent_at

    def infer_mount(self, results: Iterable[ParseResult]) -> None:
        """Infer `mount` from the absolute locations that Airflow 2 reports in `results` and in the recorded DAGs.

        The mount is the prefix that maps the most active locations to files in the dags directory. In a tie, the
        current mount is preferred, and then the shortest one.
        """
        all_results = (*results, *(dag.result for dag in self.dags.values()))
        locations = {result.location for result in all_results if result.location and result.is_active}
        match_counts: Counter[str] = Counter()
        for location in locations:
            file_path = _strip_zip_member(location)
            is_airflow_example = "/airflow/example_dags/" in file_path and "-packages/" in file_path
            if not is_airflow_example:
                candidates = ("/", *(f"{directory}/" for directory in paths.iter_parents(file_path)))
                match_counts.update(mount for mount in candidates if file_path.removeprefix(mount) in self._files)
        best_mount = max(
            match_counts, key=lambda mount: (match_counts[mount], mount == self.mount, -len(mount)), default=self.mount
        )
        if best_mount != self.mount:
            self.mount = best_mount
            self._reindex_dags()

    def _reindex_dags(self) -> None:
        """Recompute the path of each DAG, after a change of `mount`."""
        self._changed_paths.update(self._dags_by_path)
        self._dags_by_path.clear()
        self._paths_by_dag_id.clear()
        for dag in list(self.dags.values()):
            self._store_dag(dag._replace(path=self._resolve_location(dag.result.location)))

    def _iter_errors(self) -> Iterator[ParseObservation]:
        for errors in self.errors.values():
            yield from errors.values()

    def _store_dag(self, observation: ParseObservation) -> None:
        """Make `observation` the latest one of its DAG, and update the indexes."""
        dag_id = observation.result.key
        previous = self.dags.get(dag_id)
        self.dags[dag_id] = observation
        if observation.path:
            self._dags_by_path[observation.path][dag_id] = observation
            self._paths_by_dag_id[dag_id].add(observation.path)
        if not observation.result.is_paused:
            self.unpaused_dag_ids.add(dag_id)
        if not previous or (previous.result, previous.path) != (observation.result, observation.path):
            self._changed_paths |= self.get_source_paths(dag_id)

    def _build_observation(
        self,
        result: ParseResult,
        response: TimedResults,
        config: AirflowConfig,
        *,
        end_timestamp: float,
        previous: ParseObservation | None,
        previous_read_at: float,
    ) -> ParseObservation:
        """Return the observation of `result` in `response`, and update the clock offsets from its timestamp.

        `previous` is the last observation with the same key, and `previous_read_at` is when the last request that
        covered that key was sent.
        """
        path = self._resolve_location(result.location)
        if previous and previous.result.timestamp == result.timestamp:  # The same parse, so the same bounds.
            return previous._replace(result=result, path=path, last_read_at=response.sent_at)
        self._timestamp_offset = max(self._timestamp_offset, result.timestamp - response.received_at)
        estimated_end = end_timestamp - self.clock_offset
        ended_after = max(previous_read_at, estimated_end - MAX_CLOCK_SKEW)
        previous_ended_after = previous.ended_after if previous and previous.path == path else NEVER
        overlaps_previous = False
        if previous and previous.path == path and result.duration is not None:
            overlaps_previous = end_timestamp - result.duration + TIMESTAMP_LAG < previous.result.timestamp

        # There are three lower bounds on the start. First, no parse takes longer than the timeout. Second, two parses
        # of one file do not overlap, unless the duration shows that they do.
        started_after = estimated_end - config.parse_timeout - MAX_CLOCK_SKEW
        if not overlaps_previous:
            started_after = max(started_after, previous_ended_after)
        # Third, Airflow 3.1 and later report the duration of a successful parse.
        if result.duration is not None:
            processor_offset = self._calibrate_processor_clock(end_timestamp - ended_after, now=response.received_at)
            earliest_end = min(estimated_end, end_timestamp - processor_offset)
            started_after = max(started_after, earliest_end - result.duration - TIMESTAMP_LAG)

        return ParseObservation(
            result,
            path,
            started_after=started_after,
            ended_after=ended_after,
            first_seen_at=response.received_at,
            last_read_at=response.sent_at,
            previous_timestamp=previous.result.timestamp if previous else None,
            previous_ended_after=previous_ended_after,
            is_consecutive=response.received_at - previous_read_at < (result.duration or 0) + MIN_PARSE_GAP,
            overlaps_previous=overlaps_previous,
        )

    def _calibrate_processor_clock(self, max_offset: float, now: float) -> float:
        """Record `max_offset`, an upper bound on the DAG processor's clock offset, and return the tightest recent one.

        Each new timestamp yields a bound, because its parse ended after the last read that did not return it.
        """
        if not self._calibration or max_offset <= self._calibration.max_offset or now > self._calibration.expires_at:
            self._calibration = _ClockCalibration(max_offset, expires_at=now + CALIBRATION_TTL)
        return self._calibration.max_offset

    def _resolve_location(self, location: str | None) -> DagPath | None:
        """Return the path of the file at `location`, or of its zip archive. Return None outside of `mount`."""
        if location is None or self.mount is None or not location.startswith(self.mount):
            return None
        path = DagPath(location.removeprefix(self.mount))
        if path in self._files:
            return path
        for parent in paths.iter_parents(path):
            if parent in self._files or paths.is_zip(parent):
                return parent
        return path


def _strip_zip_member(location: str) -> str:
    """Return the path of the archive if `location` is a zip member, or else `location` without a trailing slash."""
    head, separator, _ = location.partition(".zip/")
    return (head + separator).removesuffix("/")
