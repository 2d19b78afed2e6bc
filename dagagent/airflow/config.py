"""The version and the options of Airflow on which a parse status depends.

`OPTIONS` declares each option. Two modules repeat a part of it, and `tests/unit/test_airflow_config.py` checks that
they agree with it: `settings`, which reads the variables, and `airflow_runtime`, which cannot import the agent.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dagagent import paths
from dagagent.analysis.discovery import DiscoveryConfig
from dagagent.settings import Settings, get_variable_name

type AirflowVersion = tuple[int, int]
"""The major and the minor version."""
type ReportedOptions = Mapping[str, str]
"""The option values that Airflow's REST API or a checker reports, by `section.option`."""

DEFAULT_FETCH_INTERVAL = 10
"""The default of `[core] min_serialized_dag_fetch_interval`, in seconds."""


class AirflowOption(NamedTuple):
    """The sources of one field of `AirflowConfig`, in a range of Airflow versions."""

    config_field: str
    name: str
    """Airflow's name for the option, as `section.option`."""
    settings_fields: tuple[str, ...]
    """The fields of `Settings` that configure it, in order of precedence. The first one has the default."""
    since: AirflowVersion = (0, 0)
    """The first version in the range."""
    before: AirflowVersion | None = None
    """The first version after the range, or None if the range has no end."""

    @property
    def variable_name(self) -> str:
        """The environment variable that sets the option in Airflow."""
        return f"AIRFLOW__{self.name.replace('.', '__').upper()}"

    def applies_to(self, version: AirflowVersion) -> bool:
        """Return whether `version` is in the range."""
        return self.since <= version and (self.before is None or version < self.before)


# Airflow 3 still accepts Airflow 2's option names, except that 3.0 ignores the old name of the parse timeout.
OPTIONS = (
    AirflowOption("update_interval", "core.min_serialized_dag_update_interval", ("update_interval",)),
    AirflowOption("safe_mode", "core.dag_discovery_safe_mode", ("safe_mode",)),
    AirflowOption("ignore_syntax", "core.dag_ignore_file_syntax", ("ignore_syntax",)),
    AirflowOption("fetch_interval", "core.min_serialized_dag_fetch_interval", ("fetch_interval",), before=(3, 0)),
    AirflowOption("parse_timeout", "core.dag_file_processor_timeout", ("parse_timeout_2",), before=(3, 0)),
    AirflowOption(
        "parse_timeout", "dag_processor.dag_file_processor_timeout", ("parse_timeout_3",), since=(3, 0), before=(3, 1)
    ),
    AirflowOption(
        "parse_timeout",
        "dag_processor.dag_file_processor_timeout",
        ("parse_timeout_3", "parse_timeout_2"),
        since=(3, 1),
    ),
    AirflowOption("scan_interval", "scheduler.dag_dir_list_interval", ("scan_interval_2",), before=(3, 0)),
    AirflowOption(
        "scan_interval", "dag_processor.refresh_interval", ("scan_interval_3", "scan_interval_2"), since=(3, 0)
    ),
    AirflowOption("extra_suffixes", "dag_processor.dag_importer_configs", (), since=(3, 0)),
)


@dataclass(frozen=True)
class AirflowConfig:
    """The effective configuration of one Airflow installation. The defaults are Airflow's. Times are in seconds."""

    version: AirflowVersion = (3, 4)
    update_interval: float = 30
    """For this long after it has serialized a DAG, Airflow parses new content but keeps the old tasks."""
    fetch_interval: float = 0
    """For this long, Airflow 2's webserver serves the old tasks from its cache."""
    parse_timeout: float = 50
    """The DAG processor kills a parse after this time."""
    scan_interval: float = 300
    """The interval at which the DAG processor scans the dags directory for new and deleted files."""
    safe_mode: bool = True
    ignore_syntax: str | None = None
    """The syntax of `.airflowignore`, or None for the default of `version`."""
    extra_suffixes: frozenset[str] = frozenset()
    """The suffixes of the files that additional DAG importers parse."""
    commits_early: bool = False
    """Whether a partial parse result can be visible.

    The FAB auth manager commits whenever it changes a DAG's permissions. The file's DAGs are then visible before its
    remaining tasks and import errors are stored.
    """
    is_reported: bool = False
    """Whether Airflow or a checker has reported `update_interval`, and so presumably the other options."""
    mismatches: tuple[str, ...] = ()
    """A message for each duration that has different values in the agent's settings and in Airflow."""

    @property
    def is_airflow_2(self) -> bool:
        """Whether the version is older than 3.0."""
        return self.version < (3, 0)

    @property
    def can_force_scan(self) -> bool:
        """Whether any parse request also triggers a scan of the whole dags directory, as on Airflow 3."""
        return not self.is_airflow_2

    @property
    def reports_parse_duration(self) -> bool:
        """Whether the REST API reports the duration of a successful parse."""
        return self.version >= (3, 1)

    @property
    def task_cache_ttl(self) -> float:
        """For how long the REST API can serve the tasks from before a parse. From 3.1, it always reads the database."""
        return DEFAULT_FETCH_INTERVAL if self.version == (3, 0) else self.fetch_interval

    @property
    def discovery_config(self) -> DiscoveryConfig:
        """The options that determine which files Airflow parses."""
        return DiscoveryConfig(self.version, self.safe_mode, self.ignore_syntax, self.extra_suffixes)

    def flags_dags_on_error(self, path: str) -> bool:
        """Return whether Airflow sets `has_import_errors` on the DAGs of `path` as it stores any error of the file."""
        return self.version >= (3, 2) and paths.is_source(path)

    def may_hide_errors(self, path: str) -> bool:
        """Return whether `path` can have an import error that does not flag its DAGs, and that the next scan deletes.

        This affects an error that is not stored under the file's own name: up to Airflow 3.3, an error of a zip
        member, and on 3.0 and 3.1 a serialization error, which is stored under the absolute path.
        """
        return (3, 0) <= self.version < (3, 2) or (self.version < (3, 4) and paths.is_zip(path))


@functools.cache
def get_options(version: AirflowVersion) -> Mapping[str, AirflowOption]:
    """Return the options that Airflow `version` has, by field of `AirflowConfig`."""
    return {option.config_field: option for option in OPTIONS if option.applies_to(version)}


def get_option_names(version: AirflowVersion) -> dict[str, str]:
    """Return `section.option` for each field of `AirflowConfig` that Airflow `version` can report."""
    return {config_field: option.name for config_field, option in get_options(version).items()}


def resolve_config(version: AirflowVersion, settings: Settings, reports: Iterable[ReportedOptions]) -> AirflowConfig:
    """Return the configuration of Airflow `version`, from the agent's `settings` and Airflow's `reports`.

    For a duration, the longest of the reported and the explicitly configured values applies, because a value that is
    too short can cause a false `live`. For safe mode and the ignore syntax, the first report takes precedence over
    `settings`. A default applies only if there is no other value.
    """
    resolver = _OptionResolver(get_options(version), settings, list(reports))
    safe_modes = [text.lower() in ("true", "t", "1") for text in resolver.list_reported_values("safe_mode")]
    ignore_syntaxes = resolver.list_reported_values("ignore_syntax")
    has_yaml_importer = "yaml" in "".join(resolver.list_reported_values("extra_suffixes")).lower()
    return AirflowConfig(
        version,
        update_interval=resolver.resolve_duration("update_interval"),
        fetch_interval=resolver.resolve_duration("fetch_interval"),
        parse_timeout=resolver.resolve_duration("parse_timeout"),
        scan_interval=resolver.resolve_duration("scan_interval"),
        safe_mode=safe_modes[0] if safe_modes else resolver.get_configured_value("safe_mode"),
        ignore_syntax=ignore_syntaxes[0] if ignore_syntaxes else resolver.get_configured_value("ignore_syntax"),
        extra_suffixes=paths.YAML_SUFFIXES if has_yaml_importer else frozenset(),
        is_reported=bool(resolver.list_reported_values("update_interval")),
        mismatches=tuple(resolver.mismatches),  # Last, because `resolve_duration` appends to it.
    )


class _OptionResolver:
    """Looks up fields of `AirflowConfig` in the settings and the reports, and collects the mismatches."""

    def __init__(
        self, options: Mapping[str, AirflowOption], settings: Settings, reports: list[ReportedOptions]
    ) -> None:
        self.mismatches: list[str] = []
        self._options = options
        self._settings = settings
        self._reports = reports

    def list_reported_values(self, config_field: str) -> list[str]:
        """Return the values of `config_field`, in the order of the reports."""
        option = self._options.get(config_field)
        if option is None:
            return []
        return [report[option.name] for report in self._reports if option.name in report]

    def get_configured_value(self, config_field: str) -> Any:
        """Return the value of `config_field` in the settings, which may be the default."""
        return getattr(self._settings, self._select_settings_field(config_field))

    def resolve_duration(self, config_field: str) -> float:
        """Return the seconds for `config_field`, or 0 if this Airflow version has no such option."""
        if config_field not in self._options:
            return 0
        settings_field = self._select_settings_field(config_field)
        configured_value = float(getattr(self._settings, settings_field))
        reported_values = [
            float(text) for text in self.list_reported_values(config_field) if text.replace(".", "", 1).isdecimal()
        ]
        if not reported_values:
            return configured_value
        reported_value = max(reported_values)
        if settings_field not in self._settings.model_fields_set:
            return reported_value
        if reported_value != configured_value:
            self.mismatches.append(
                f"{get_variable_name(settings_field)} is {configured_value:g} for the agent but {reported_value:g} in "
                "Airflow, so the agent uses the larger value; set both to the same value"
            )
        return max(configured_value, reported_value)

    def _select_settings_field(self, config_field: str) -> str:
        """Return the first settings field for `config_field` that is set, or else the one that has the default."""
        settings_fields = self._options[config_field].settings_fields
        for settings_field in settings_fields:
            if settings_field in self._settings.model_fields_set:
                return settings_field
        return settings_fields[0]
