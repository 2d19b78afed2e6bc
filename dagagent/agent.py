"""The composition root: it creates the components of one agent, and runs their background tasks."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial

from dagagent.airflow import config
from dagagent.analysis.analyzer import FileAnalyzer
from dagagent.analysis.discovery import DiscoveryConfig
from dagagent.analysis.file_analysis import AnalysisLimits
from dagagent.changes.committer import Committer
from dagagent.changes.evaluation import ChangeEvaluator
from dagagent.changes.preparer import ChangePreparer
from dagagent.changes.reconciler import ChangeReconciler
from dagagent.changes.removals import RemovalDetector
from dagagent.changes.revert import RevertStager
from dagagent.changes.service import ChangeService
from dagagent.changes.trial_runner import TrialRunner
from dagagent.changes.undo import ChangeFinalizer
from dagagent.changes.unpause import UnpauseReconciler
from dagagent.changes.waiting import WaitingChanges
from dagagent.changes.writer_pool import WriterPool
from dagagent.checker.client import CheckerClient
from dagagent.clock import Clock
from dagagent.errors import ConfigurationError
from dagagent.filesystem import operations
from dagagent.filesystem.dags_directory import DagsDirectory
from dagagent.filesystem.index import FileIndex
from dagagent.filesystem.watcher import DirectoryWatcher
from dagagent.health import HealthReporter
from dagagent.metrics import Metrics
from dagagent.queries.files import FileQueryService
from dagagent.queries.history import HistoryService
from dagagent.queries.serializers import FileSerializer
from dagagent.settings import Settings
from dagagent.status.cache import InitialFiles, StatusCacheManager
from dagagent.status.dag_inventory import DagInventory
from dagagent.status.service import StatusService
from dagagent.store.state_directory import ChangeLogUpdate, StateDirectory

logger = logging.getLogger(__name__)

CHECKER_POLL_INTERVAL = 1.0
TASK_RESTART_DELAY = 1.0

type BackgroundTask = Callable[[], Coroutine[None, None, None]]


class Agent:
    """Creates the components from `settings`, and starts and stops them."""

    def __init__(self, settings: Settings) -> None:
        self.clock: Clock = time.monotonic
        self.settings = settings
        self.metrics = Metrics()
        self.ready = asyncio.Event()
        """Set after the initial scan. Until then, only the routes without authentication respond."""
        self.dags_directory = DagsDirectory(settings.dags_folder)
        self.index = _create_index(self.dags_directory, settings)
        self.state_directory = StateDirectory(
            self.dags_directory, settings, self.index.entries.keys(), self._apply_change_log_update
        )
        allocate_path = self.state_directory.staging.allocate_path
        self.checker_client = CheckerClient(self.dags_directory.state_path, settings, allocate_path)
        self.status_service = StatusService(
            self.index, settings, self.metrics, self.clock, lambda: self.checker_client.reported_options
        )
        self.health_reporter = HealthReporter(
            self.state_directory, self.checker_client, self.status_service, self.ready
        )
        self._cache_manager = StatusCacheManager(
            self.index, self.status_service.tracker, settings, allocate_path, self.clock
        )
        self.history_service = HistoryService(self.state_directory, self.index)
        self.revert_stager = RevertStager(self.state_directory, self.index, self.history_service)
        inventory = DagInventory(self.index, self.status_service.view)
        serializer = FileSerializer(self.index, inventory)
        self.file_service = FileQueryService(self.index, self.status_service, serializer, self.clock)
        self.change_service = self._create_change_service(inventory, serializer)
        self.reconciler = self.change_service.reconciler
        self.writer_pool = self.change_service.writer_pool

    def _create_change_service(self, inventory: DagInventory, serializer: FileSerializer) -> ChangeService:
        index, state_directory, status_service = self.index, self.state_directory, self.status_service
        writer_pool = WriterPool(status_service.tracker.process_pending_events)
        removal_detector = RemovalDetector(index, inventory, state_directory)
        waiting_changes = WaitingChanges(state_directory, index)
        preparer = ChangePreparer(
            state_directory, index, status_service.view, inventory, removal_detector, waiting_changes, self.settings
        )
        unpause_reconciler = UnpauseReconciler(state_directory, status_service, self.clock)
        reconciler = ChangeReconciler(
            state_directory=state_directory,
            index=index,
            status_service=status_service,
            evaluator=ChangeEvaluator(index, inventory, removal_detector),
            finalizer=ChangeFinalizer(state_directory, index),
            unpause_reconciler=unpause_reconciler,
            writer_pool=writer_pool,
            metrics=self.metrics,
            clock=self.clock,
        )
        return ChangeService(
            index=index,
            status_service=status_service,
            inventory=inventory,
            removal_detector=removal_detector,
            committer=Committer(state_directory, index, status_service.view, preparer, waiting_changes),
            trial_runner=TrialRunner(self.checker_client, index, status_service.tracker, self.metrics, self.clock),
            reconciler=reconciler,
            unpause_reconciler=unpause_reconciler,
            writer_pool=writer_pool,
            serializer=serializer,
            metrics=self.metrics,
            clock=self.clock,
            max_wait=self.settings.max_wait,
        )

    @contextlib.asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Run the background tasks for the duration of the context, then shut down in order."""
        await asyncio.to_thread(self._create_directories)
        background_task = asyncio.create_task(self._run_background_tasks())
        try:
            yield
        finally:
            self.index.is_closing = True
            self.status_service.stop_waits()
            await self.reconciler.close()
            background_task.cancel()
            await asyncio.wait([background_task])
            if self.ready.is_set():
                await self._cache_manager.save_if_changed()
            await asyncio.to_thread(self.state_directory.close)
            await self.status_service.close()

    def _create_directories(self) -> None:
        """Create the dags directory and the state directory, and install the checker."""
        dags_folder = self.settings.dags_folder
        try:
            for directory in (*reversed(dags_folder.parents), dags_folder):
                if not directory.is_dir() and not operations.create_directory(os.path.realpath(directory)):
                    raise NotADirectoryError(0, f"a file exists at {directory}")
        except OSError as error:
            raise ConfigurationError(
                f"AIRFLOW__CORE__DAGS_FOLDER: cannot create the directory {dags_folder}: {error.strerror}"
            ) from None
        try:
            self.state_directory.prepare()
            self.checker_client.install_runtime(replace=True)
        except OSError as error:  # /health reports this, and each rescan tries again.
            logger.error("the dags directory is not writable", extra={"cause": error.strerror})

    def _repair_state_directory(self) -> None:
        with contextlib.suppress(OSError, ConfigurationError):  # /health reports both.
            self.state_directory.prepare()
            self.checker_client.install_runtime(replace=False)

    def _apply_change_log_update(self, update: ChangeLogUpdate) -> None:
        """Update the index from `update`. This runs under the state lock, so its holder plans on current files."""
        if update.needs_rescan:
            self.index.scan_directory()
        elif update.changed_paths:
            self.index.refresh_paths(
                {alias for path in update.changed_paths for alias in self.index.list_aliases(path)}
            )
        for file_reads in update.file_reads:
            self.index.record_file_reads(file_reads)

    async def _run_background_tasks(self) -> None:
        tracker = self.status_service.tracker
        tracker.add_initial_files(*await asyncio.to_thread(self._scan_initial_files))
        self.index.listener = partial(tracker.post_event, asyncio.get_running_loop())
        self.ready.set()
        watcher = DirectoryWatcher(self.index, self._repair_state_directory)
        tasks: list[BackgroundTask] = [
            watcher.watch_events,
            watcher.rescan_periodically,
            self._poll_checker_status,
            self._cache_manager.save_periodically,
            self.reconciler.recover_orphaned_changes,
        ]
        if self.status_service.is_airflow_configured:
            tasks += [self.status_service.poll_airflow, self.change_service.unpause_reconciler.retry_periodically]
        await asyncio.gather(*map(_supervise_task, tasks))

    def _scan_initial_files(self) -> InitialFiles:
        volume_clock_lag = 0.0
        with contextlib.suppress(OSError, ConfigurationError):  # /health reports both.
            volume_clock_lag = self.state_directory.probe_write()
            self.checker_client.refresh_status()
        return self._cache_manager.load_initial_files(volume_clock_lag)

    async def _poll_checker_status(self) -> None:
        while True:
            await asyncio.sleep(CHECKER_POLL_INTERVAL)
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self.checker_client.refresh_status)


def _create_index(dags_directory: DagsDirectory, settings: Settings) -> FileIndex:
    """Return an empty index that assumes the newest Airflow until the connection reports a version."""
    limits = AnalysisLimits(
        max_source_size=int(settings.max_source_size),
        max_archive_size=int(settings.max_archive_size),
        max_archive_members=settings.max_archive_members,
        max_check_memory=int(settings.max_check_memory),
    )
    assumed_config = config.resolve_config(DiscoveryConfig.version, settings, [])
    return FileIndex(dags_directory, FileAnalyzer(limits, settings.compile_timeout), assumed_config.discovery_config)


async def _supervise_task(task: BackgroundTask) -> None:
    """Run `task`, and restart it whenever it raises or returns."""
    while True:
        try:
            await task()
        except Exception:
            logger.exception("a background task failed and will be restarted")
        await asyncio.sleep(TASK_RESTART_DELAY)
