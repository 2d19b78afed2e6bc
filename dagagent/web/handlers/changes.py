"""The handlers that deploy an archive, read the change log, and revert a change."""

import asyncio
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from dagagent import paths
from dagagent.archive.extractor import ArchiveExtractor
from dagagent.changes import responses
from dagagent.changes.request import Action, WriteOptions
from dagagent.errors import ApiError
from dagagent.models import Change, Changes, Deployed
from dagagent.queries import diff, serializers
from dagagent.store.change_log import ChangeRecord
from dagagent.web.handlers.change_submission import build_change_request, submit_change
from dagagent.web.query_parameters import Prefix, Query, WaitQuery
from dagagent.web.quoting import quote_value
from dagagent.web.routing import RequestContext, RouteTable

MAX_PAGE_SIZE = 1000

ChangeId = Annotated[int, Meta(ge=1)]

routes = RouteTable()


class DeployQuery(WriteOptions):
    """The write options, the target directory of the archive, and whether to prune that directory."""

    prefix: Prefix = ""
    prune: Annotated[bool, Meta(description="Delete the files under `prefix` that are not in the archive")] = False


class ListChangesQuery(Query):
    """The filter and the pagination parameters of the change log."""

    prefix: Annotated[str, Meta(description="Only changes to this directory or file")] = ""
    limit: Annotated[int, Meta(ge=1, description=f"The page size; capped at {MAX_PAGE_SIZE} changes")] = 50
    after: Annotated[ChangeId | None, Meta(description="The `next` cursor of the previous page")] = None


class RevertQuery(WriteOptions):
    """The write options, and the later changes that the revert includes."""

    later: Annotated[bool, Meta(description="Also revert every later change under `prefix`")] = False
    prefix: Annotated[str, Meta(description="With `later`: a directory; defaults to that of the change's files")] = ""


@routes.register_handler("POST /deploy", {200: Deployed, 202: Deployed}, operation_id="deploy", body_format="bytes")
async def deploy_archive(context: RequestContext, query: DeployQuery) -> web.Response:
    """Deploy a tar or zip archive under `prefix` as one change: either all files are applied, or none."""
    agent, principal = context.agent, context.principal
    request = build_change_request(context, query, Action.DEPLOY)
    request.prefix = await context.parse_prefix(query.prefix)
    request.prune = query.prune
    if query.prune and not query.prefix:
        raise ApiError("prune_refused", "`prune` requires `prefix`. To prune the whole dags directory, set prefix=/.")
    # Without `prune`, a token may deploy to a parent of its own prefix, because access is checked for each file.
    if query.prune or not paths.is_under(principal.prefix, request.prefix):
        principal.require_access(paths.join(request.prefix, ""))
    body = await context.body_reader.read_body(
        agent.settings.max_archive_size, "max_archive_size", allowed_encodings=("gzip",)
    )
    extractor = ArchiveExtractor(request, agent.dags_directory, agent.settings)
    await agent.writer_pool.run(extractor.extract_archive, body.file_path)
    result = await submit_change(context, request, body)
    deployed = responses.build_deployed_response(result, request)
    return await context.build_response(deployed, responses.get_http_status(result, query), dag_files=result.dag_files)


@routes.register_handler("GET /changes", {200: Changes}, operation_id="list_changes")
async def list_changes(context: RequestContext, query: ListChangesQuery) -> web.Response:
    """List changes, newest first."""
    history_service = context.agent.history_service
    prefix = await context.parse_prefix_or_path(query.prefix)
    page_size = min(query.limit, MAX_PAGE_SIZE)

    def read_page() -> tuple[Changes, list[ChangeRecord]]:
        # One additional record shows whether there is a next page.
        records = history_service.list_changes(context.principal, prefix, query.after, page_size + 1)
        next_cursor = records[page_size - 1].id if len(records) > page_size else None
        changes = [serializers.serialize_change(record) for record in records[:page_size]]
        return Changes(changes, next_cursor), records

    page, records = await history_service.run_query(read_page)
    return await context.build_response(page, changes=records)


@routes.register_handler("GET /changes/{id}", {200: Change, 202: Change}, operation_id="get_change")
async def get_change(context: RequestContext, query: WaitQuery) -> web.Response:
    """Get a change. With `wait`, respond when it is applied or undone, or with 202 on timeout."""
    record = await _read_change_record(context)
    if query.wait:
        deadline = context.agent.clock() + query.wait
        record = await context.agent.reconciler.wait_for_outcome(record, deadline, awaits_late_results=True)
    status = 202 if query.wait and record.outcome == "waiting" else 200
    return await context.build_response(serializers.serialize_change(record), status, changes=[record])


@routes.register_handler("GET /changes/{id}/diff", {200: "text/plain"}, operation_id="get_diff")
async def get_diff(context: RequestContext, query: Query) -> web.Response:
    """Get a change as a unified diff."""
    history_service = context.agent.history_service
    record = await _read_change_record(context)
    operations = [operation for operation in record.operations if context.principal.can_access(operation.path)]
    diff_text = await history_service.run_query(diff.format_diff, operations, history_service)
    return web.Response(text=diff_text, headers={"X-Content-Type-Options": "nosniff"})


@routes.register_handler("POST /changes/{id}/revert", {200: Deployed, 202: Deployed}, operation_id="revert")
async def revert_change(context: RequestContext, query: RevertQuery) -> web.Response:
    """Revert all files of a change. The revert is a new change, and is validated like any other write."""
    if query.prefix and not query.later:
        raise ApiError(
            "bad_request",
            f"`prefix` ({quote_value(query.prefix)}) requires `later`, because it selects only later changes. "
            "The specified change is always reverted completely.",
        )
    request = build_change_request(context, query, Action.REVERT)
    prefix = await context.parse_prefix(query.prefix) if query.prefix else None
    change_id = context.parse_change_id()
    await context.agent.writer_pool.run(
        context.agent.revert_stager.stage_revert, request, change_id, includes_later=query.later, prefix=prefix
    )
    result = await submit_change(context, request)
    deployed = responses.build_deployed_response(result, request)
    return await context.build_response(deployed, responses.get_http_status(result, query), dag_files=result.dag_files)


async def _read_change_record(context: RequestContext) -> ChangeRecord:
    """Return the record of the change whose id is in the URL."""
    change_id = context.parse_change_id()
    return await asyncio.to_thread(context.agent.history_service.get_change, change_id, context.principal)
