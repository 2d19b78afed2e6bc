"""Analyzes the content of one file: Python source, a YAML spec, an .airflowignore file or a zip archive."""

import ast
import codecs
import contextlib
import errno
import platform
import re
import warnings
import zipfile
from typing import IO

from msgspec import Struct, structs

from dagagent import paths
from dagagent.analysis import file_access
from dagagent.analysis.module_summary import (
    UNANALYZABLE_SUMMARY,
    ModuleSummary,
    SideEffects,
    intern_fields,
    is_reserved_module_name,
    summarize_module,
)
from dagagent.analysis.runtime_summary import RuntimeSummary, join_words

PYTHON_VERSION = f"Python {platform.python_version()}"
SAFE_MODE_KEYWORDS = ("airflow", "dag", "asset")
"""The strings that Airflow's safe mode searches for in a file, ignoring case."""
MAX_IGNORE_FILE_SIZE = 1 << 20

_COMPILE_FILE_NAME = "<upload>"
_LONG_IMPORT_PATTERN = re.compile(rb"(?:\bimport\b|\bfrom\b|,)[\s\\.]*+(?:[\w\x80-\xff]++[\s\\]*+\.[\s\\]*+){100}")
"""Matches an import of a name with over 100 parts. The agent does not compile such a file.

Python's parser never frees the prefixes of a dotted import, so 40 KB of source can leak 400 MB.
"""
_FILE_REFERENCE_PATTERN = re.compile(
    r"""\$f(?:ile)?["']?\s*:(?:\s*["']?([\w./-]+)["']?[ \t\r]*(?:[,}#]|$))?""", re.MULTILINE
)
"""Matches `$file`, which includes a file in a YAML DAG of Airflow 3.4. The group captures only a simple path."""
_MODULE_REFERENCE_PATTERN = re.compile(
    r"""[:-][ \t]+["']?(?:[\w./-]*/)?(\w+(?:\.\w+)+)["']?[ \t\r]*(?:[,}#]|$)""", re.MULTILINE
)
"""Matches a YAML value such as `my.operators.Load` or `/dags/jobs.py`."""
_DATA_SUFFIXES = (".sql", ".yml", ".yaml", ".json", ".csv", ".txt", ".md", ".sh")

# `compile` emits warnings about uploaded code. The filter is global because `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=_COMPILE_FILE_NAME)


class Diagnostic(Struct, frozen=True):
    """An error that makes a file invalid."""

    message: str
    line: int | None = None
    member: str = ""
    """For a zip archive: the name of the member that contains the error."""


class FileAnalysis(Struct, frozen=True, array_like=True, gc=False):
    """The result of analyzing a file's content. It depends on the file's type, but not otherwise on its path."""

    diagnostics: tuple[Diagnostic, ...] = ()
    encoding_diagnostic: Diagnostic | None = None
    """Set if the source is not UTF-8. That is an error only if Airflow parses the file, and not for a helper."""
    safe_mode_keywords: tuple[str, ...] = ()
    """The `SAFE_MODE_KEYWORDS` that occur in the content."""
    summary: ModuleSummary = ModuleSummary()
    is_packaged: bool = False
    """Whether the file was analyzed as a packaged DAG, which is a zip archive."""
    exceeded_limit: str | None = None
    """The name of the setting whose limit the content exceeds."""
    ignore_rules: str = ""
    """For an .airflowignore file: its text."""
    is_incomplete: bool = False
    """Whether the analysis crashed or timed out. That may depend on the load, so it is repeated after a restart."""

    def __post_init__(self) -> None:
        intern_fields(self, "safe_mode_keywords")


DATA_FILE_ANALYSIS = FileAnalysis()


class AnalysisLimits(Struct, frozen=True):
    """The settings that limit the resources for the analysis of one file."""

    max_source_size: int
    max_archive_size: int
    max_archive_members: int
    max_check_memory: int


def analyze_source(source: bytes) -> FileAnalysis:
    """Compile and summarize the Python `source`. A compilation error is returned as a diagnostic."""
    lowercase_source = source.lower()
    keywords = tuple(keyword for keyword in SAFE_MODE_KEYWORDS if keyword.encode() in lowercase_source)
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in source[:2]:
        diagnostic = Diagnostic("the file is UTF-16, which Python cannot read; save it as UTF-8", line=1)
        return FileAnalysis(diagnostics=(diagnostic,), safe_mode_keywords=keywords)
    encoding_diagnostic = _check_utf8(source)
    try:
        summary = _summarize_source(source)
    except SyntaxError as error:
        diagnostic = Diagnostic(f"{type(error).__name__}: {error.msg} ({PYTHON_VERSION})", line=error.lineno or None)
    except (ValueError, RecursionError, OverflowError) as error:
        diagnostic = Diagnostic(f"{type(error).__name__}: {error} ({PYTHON_VERSION})")
    except MemoryError:
        diagnostic = Diagnostic(
            f"the file is too deeply nested or too complex for {PYTHON_VERSION} to compile within "
            "DAGAGENT_MAX_CHECK_MEMORY; split or simplify it"
        )
    else:
        return FileAnalysis(encoding_diagnostic=encoding_diagnostic, safe_mode_keywords=keywords, summary=summary)
    return FileAnalysis(
        diagnostics=(encoding_diagnostic or diagnostic,), safe_mode_keywords=keywords, summary=UNANALYZABLE_SUMMARY
    )


def _summarize_source(source: bytes) -> ModuleSummary:
    """Return the summary of `source`, or raise the compiler's error."""
    if _LONG_IMPORT_PATTERN.search(source):
        return UNANALYZABLE_SUMMARY
    with contextlib.suppress(RecursionError, MemoryError):
        return _compile_and_summarize(source)
    # An AST of Python objects needs more stack and memory than the compiler does, so the source may still be valid.
    compile(source, _COMPILE_FILE_NAME, "exec", dont_inherit=True)
    return UNANALYZABLE_SUMMARY


def _compile_and_summarize(source: bytes) -> ModuleSummary:
    """Compile `source` through its AST. This is a separate function so that the AST is freed after an error."""
    tree = ast.parse(source, _COMPILE_FILE_NAME)
    compile(tree, _COMPILE_FILE_NAME, "exec", dont_inherit=True)
    return summarize_module(tree, source)


def _check_utf8(content: bytes) -> Diagnostic | None:
    """Return a diagnostic for the first byte of `content` that is not valid UTF-8, or None if there is none."""
    try:
        content.decode()
    except UnicodeDecodeError as error:
        message = f"byte 0x{content[error.start]:02x} is not UTF-8, which Airflow needs; save the file as UTF-8"
        return Diagnostic(message, line=content.count(b"\n", 0, error.start) + 1)
    return None


def analyze_yaml(content: bytes) -> FileAnalysis:
    """Return an analysis whose read patterns match the files and modules that the YAML `content` references."""
    text = content.decode(errors="replace")
    patterns: set[str] = set()
    for referenced_path in _FILE_REFERENCE_PATTERN.findall(text):
        if referenced_path:
            patterns.add(paths.get_basename(referenced_path))
        else:
            patterns |= {file_access.ANY_DATA, file_access.ANY_SOURCE}
    for dotted_name in _MODULE_REFERENCE_PATTERN.findall(text):
        module_names = dotted_name.split(".")[:-1]
        if not is_reserved_module_name(module_names[0]) and not dotted_name.endswith(_DATA_SUFFIXES):
            patterns.update(f"{name}.py" for name in module_names if name.isidentifier())
    if not patterns:
        return DATA_FILE_ANALYSIS
    effects = SideEffects(read_patterns=tuple(sorted(patterns)))
    return FileAnalysis(summary=ModuleSummary(on_import=effects))


def analyze_ignore_file(file: IO[bytes]) -> FileAnalysis:
    """Read the rules from the .airflowignore `file`, and check its size and encoding."""
    content = file.read(MAX_IGNORE_FILE_SIZE + 1)
    if len(content) > MAX_IGNORE_FILE_SIZE:
        message = f"the file exceeds the limit of {MAX_IGNORE_FILE_SIZE} bytes for an .airflowignore; remove some rules"
        return FileAnalysis(diagnostics=(Diagnostic(message),))
    diagnostic = _check_utf8(content)
    return FileAnalysis(diagnostics=(diagnostic,) if diagnostic else (), ignore_rules=content.decode(errors="replace"))


def analyze_zip(file: IO[bytes], limits: AnalysisLimits) -> FileAnalysis:
    """Return the combined analysis of the Python members of the zip archive `file`, if it is within `limits`.

    An invalid archive is reported as a diagnostic. Raises `OSError` if `file` cannot be read.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            return _analyze_archive(archive, limits)
    except Exception as error:  # zipfile and its decompressors have no common base class for invalid input.
        # An I/O error does not depend on the content, except EINVAL: a seek to an invalid offset from the archive.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        return FileAnalysis(diagnostics=(Diagnostic(f"not a valid zip archive: {error}"),), is_packaged=True)


def _analyze_archive(archive: zipfile.ZipFile, limits: AnalysisLimits) -> FileAnalysis:
    members = archive.infolist()
    source_members = [member for member in members if _is_source_member(member.filename)]
    if exceeded_limit := _find_exceeded_limit(members, source_members, limits):
        return FileAnalysis(exceeded_limit=exceeded_limit)
    for member in source_members:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            message = "Python imports only stored or deflated zip members; recreate the archive with deflate"
            return FileAnalysis(diagnostics=(Diagnostic(message, member=member.filename),), is_packaged=True)
    if corrupt_name := archive.testzip():
        raise zipfile.BadZipFile(f"member {corrupt_name!r} is corrupt")
    return _merge_analyses({member.filename: analyze_source(archive.read(member)) for member in source_members})


def _is_source_member(name: str) -> bool:
    """Return whether the zip member `name` is Python source and not macOS metadata."""
    return name.endswith(".py") and not name.startswith(("__MACOSX/", "._"))


def _find_exceeded_limit(
    members: list[zipfile.ZipInfo], source_members: list[zipfile.ZipInfo], limits: AnalysisLimits
) -> str | None:
    if len(members) > limits.max_archive_members:
        return "max_archive_members"
    if sum(member.file_size for member in members) > limits.max_archive_size:
        return "max_archive_size"
    if any(member.file_size > limits.max_source_size for member in source_members):
        return "max_source_size"
    return None


def _merge_analyses(members: dict[str, FileAnalysis]) -> FileAnalysis:
    """Combine the analyses of `members`, which are keyed by member name, into the analysis of their archive."""
    dag_members = {name: analysis for name, analysis in members.items() if _passes_safe_mode(analysis)}
    diagnostics: list[Diagnostic] = []
    for name, analysis in members.items():
        member_diagnostics = list(analysis.diagnostics)
        if name in dag_members and analysis.encoding_diagnostic:
            member_diagnostics.append(analysis.encoding_diagnostic)
        diagnostics += [structs.replace(diagnostic, member=name) for diagnostic in member_diagnostics]
    keywords = {keyword for analysis in dag_members.values() for keyword in analysis.safe_mode_keywords}
    return FileAnalysis(
        diagnostics=tuple(diagnostics),
        safe_mode_keywords=tuple(keyword for keyword in SAFE_MODE_KEYWORDS if keyword in keywords),
        summary=_merge_summaries(members, dag_members),
        is_packaged=True,
    )


def _passes_safe_mode(analysis: FileAnalysis) -> bool:
    return "airflow" in analysis.safe_mode_keywords and len(analysis.safe_mode_keywords) > 1


def _merge_summaries(members: dict[str, FileAnalysis], dag_members: dict[str, FileAnalysis]) -> ModuleSummary:
    """Combine the summaries of all `members`. The DAG ids come only from `dag_members`, which Airflow parses."""
    unconditional_dag_ids: list[tuple[str, int]] = []
    dag_ids: list[str] = []
    for name, analysis in dag_members.items():
        dag_ids += analysis.summary.dag_ids
        if "/" not in name:  # Only Airflow 3.4 parses members in subdirectories, so their ids are conditional.
            unconditional_dag_ids += analysis.summary.unconditional_dag_ids

    summaries = [analysis.summary for analysis in members.values()]
    all_effects = [effects for summary in summaries for effects in (summary.on_import, summary.on_use)]
    absolute_imports = tuple({name for summary in summaries for name in summary.imports if not name.startswith(".")})
    called_packages = {package for effects in all_effects for package in effects.called_packages}
    bundled_packages = {name.partition("/")[0].removesuffix(".py") for name in members}
    local_packages = {"", *bundled_packages}  # A relative import starts with an empty name.
    function_imports = (
        reference
        for summary in summaries
        for reference in summary.runtime.function_imports.split()
        if re.split("[.:]", reference)[0] not in local_packages
    )
    return ModuleSummary(
        unconditional_dag_ids=tuple(unconditional_dag_ids),
        dag_ids=tuple(dag_ids),
        has_computed_dag_ids=any(summary.has_computed_dag_ids or summary.on_use.builds_dags for summary in summaries),
        imports=absolute_imports,
        extends_path=any(summary.extends_path for summary in summaries),
        may_grant_access=any(summary.may_grant_access for summary in summaries),
        runtime=RuntimeSummary(function_imports=join_words(function_imports)),
        on_import=SideEffects(
            builds_dags=any(effects.builds_dags for effects in all_effects),
            used_names=absolute_imports,
            called_packages=tuple(called_packages - bundled_packages),
            read_patterns=tuple({pattern for effects in all_effects for pattern in effects.read_patterns}),
        ),
    )
