"""Summarizes the DAG ids, imports and side effects of a Python module from its syntax tree, without executing it."""

import ast
import builtins
import sys
from collections.abc import Hashable, Iterable
from functools import lru_cache

from msgspec import Struct, structs

from dagagent.analysis import file_access
from dagagent.analysis.dag_definitions import DagDefinitionFinder
from dagagent.analysis.runtime_summary import RuntimeSummary, summarize_runtime
from dagagent.analysis.scopes import Scope, SymbolTable, truncate_dotted_name


def intern_fields(struct: Struct, *field_names: str) -> None:
    """Replace the values of `field_names` in the frozen `struct` with shared, equal objects.

    Most files in a dags directory have the same imports and side effects, so this halves the memory of the index.
    """
    for field_name in field_names:
        structs.force_setattr(struct, field_name, _intern_value(getattr(struct, field_name)))


@lru_cache(maxsize=4096)
def _intern_value(value: Hashable) -> Hashable:
    """Return the cached object that equals `value`, or cache and return `value`."""
    return value


class SideEffects(Struct, frozen=True, omit_defaults=True):
    """The possible effects of running a part of a module."""

    builds_dags: bool = False
    """Whether the code calls Airflow to create a DAG."""
    used_names: tuple[str, ...] = ()
    """The dotted names of the imports that the code references, except those from Airflow."""
    called_packages: tuple[str, ...] = ()
    """The top-level packages that the code calls, except `file_access.KNOWN_PACKAGES`."""
    read_patterns: tuple[str, ...] = ()
    """The patterns of the files that the code may read. `file_access` defines their syntax."""


NO_EFFECTS = SideEffects()


class ModuleSummary(Struct, frozen=True, array_like=True, gc=False):
    """The result of the static analysis of one module."""

    unconditional_dag_ids: tuple[tuple[str, int], ...] = ()
    """The id and line number of each DAG that the module defines on every import."""
    dag_ids: tuple[str, ...] = ()
    """All constant DAG ids that the module may define on import."""
    has_computed_dag_ids: bool = False
    """Whether the module may also define ids that are not in `dag_ids`."""
    task_ids: str = ""
    """The task ids that the module defines on every import, separated by spaces."""
    imports: tuple[str, ...] = ()
    """The imported dotted names, except those from Airflow. A relative import keeps its leading dots."""
    extends_path: bool = False
    """Whether the module may modify `sys.path`."""
    on_import: SideEffects = NO_EFFECTS
    """The effects of the top-level code, including the functions and classes that it references."""
    on_use: SideEffects = NO_EFFECTS
    """The combined effects of all functions and classes of the module."""
    fallible_imports: tuple[str, ...] | None = None
    """The imports from outside the standard library, if nothing else can fail on import; otherwise None."""
    uncalled_dag_functions: tuple[str, ...] = ()
    """The names of the `@dag` functions that are not referenced on import."""
    may_grant_access: bool = False
    """Whether the module may set the `access_control` of a DAG."""
    runtime: RuntimeSummary = RuntimeSummary()

    def __post_init__(self) -> None:
        intern_fields(self, "imports", "on_import", "on_use", "runtime")


_UNKNOWN_EFFECTS = SideEffects(builds_dags=True, read_patterns=(file_access.ANY_DATA, file_access.ANY_SOURCE))
UNANALYZABLE_SUMMARY = ModuleSummary(
    has_computed_dag_ids=True, on_import=_UNKNOWN_EFFECTS, on_use=_UNKNOWN_EFFECTS, may_grant_access=True
)
"""The conservative summary of source that the agent cannot analyze: it may define any DAG and read any file."""


def is_reserved_module_name(name: str) -> bool:
    """Return whether the top-level module `name` belongs to Airflow or to the standard library."""
    return name == "airflow" or name in sys.stdlib_module_names


def summarize_module(tree: ast.Module, source: bytes) -> ModuleSummary:
    """Return the summary of a module, given its `source` and the syntax `tree` of that source."""
    symbols = SymbolTable(tree)
    finder = DagDefinitionFinder(symbols)
    import_scopes = symbols.find_reachable_scopes(symbols.module_scope)
    definition_scopes = list(symbols.definition_scopes.values())
    all_scopes = [symbols.module_scope, *definition_scopes]

    dag_ids = finder.find_possible_dag_ids(import_scopes)
    builds_dags_on_use = bool(finder.dag_functions or finder.find_possible_dag_ids(definition_scopes))
    unreachable_scopes = set(definition_scopes).difference(import_scopes)
    uncalled_functions = [
        name for name in finder.dag_functions if symbols.definition_scopes[name] in unreachable_scopes
    ]
    imports = symbols.imports | _find_constant_imports(all_scopes, symbols)
    return ModuleSummary(
        unconditional_dag_ids=tuple(finder.iter_unconditional_dag_ids()),
        dag_ids=tuple(sorted(filter(None, dag_ids))),
        has_computed_dag_ids=None in dag_ids,
        task_ids=" ".join(finder.iter_unconditional_task_ids()),
        imports=_exclude_airflow_names(imports),
        extends_path=symbols.extends_path,
        on_import=_find_side_effects(import_scopes, symbols, builds_dags=bool(dag_ids)),
        on_use=_find_side_effects(definition_scopes, symbols, builds_dags=builds_dags_on_use),
        fallible_imports=_find_fallible_imports(imports, symbols),
        uncalled_dag_functions=tuple(sorted(uncalled_functions)),
        may_grant_access=b"access_control" in source or finder.has_unpacked_dag_arguments(all_scopes),
        runtime=summarize_runtime(symbols, source, is_dag_file=bool(dag_ids)),
    )


def _find_constant_imports(scopes: list[Scope], symbols: SymbolTable) -> set[str]:
    """Return the modules that `scopes` import with calls such as `import_module("name")`."""
    module_names = (file_access.get_constant_import(call, symbols) for scope in scopes for call in scope.calls)
    return {truncate_dotted_name(module_name) for module_name in module_names if module_name}


def _exclude_airflow_names(dotted_names: set[str]) -> tuple[str, ...]:
    """Return the `dotted_names` outside the `airflow` package, sorted."""
    return tuple(sorted(name for name in dotted_names if name.partition(".")[0] != "airflow"))


def _find_side_effects(scopes: list[Scope], symbols: SymbolTable, *, builds_dags: bool) -> SideEffects:
    calls = [call for scope in scopes for call in scope.calls]
    functions = [function for scope in scopes for function in scope.decorated_functions]
    callees = [call.func for call in calls]
    callees += [decorator for function in functions for decorator in function.decorator_list]
    called_names = {symbols.resolve_dotted_name(callee) for callee in callees} - {""}
    if calls:  # Any called name may come from a star import.
        called_names |= symbols.star_imports

    local_names = {name for scope in scopes for name in scope.referenced_names}
    referenced_imports = {symbols.import_aliases[name] for name in local_names if name in symbols.import_aliases}

    # Dynamically executed code can do anything, so it counts as a call of an unknown package.
    packages = {name.partition(".")[0] for name in called_names}
    packages |= local_names & {"exec", "eval"}
    if any(file_access.is_dynamic_code_load(call, symbols) for call in calls):
        packages.add("exec")
    unknown_packages = packages - file_access.KNOWN_PACKAGES - {""}

    effects = SideEffects(
        builds_dags=builds_dags,
        used_names=_exclude_airflow_names(referenced_imports | called_names),
        called_packages=tuple(sorted(unknown_packages)),
        read_patterns=tuple(sorted(file_access.find_read_patterns(scopes, symbols))),
    )
    return NO_EFFECTS if effects == NO_EFFECTS else effects


def _find_fallible_imports(imports: set[str], symbols: SymbolTable) -> tuple[str, ...] | None:
    """Return the `imports` outside the standard library, or None if the top-level code does more than bind names."""
    if symbols.module_scope.calls or not all(_is_plain_binding(node, symbols) for node in symbols.statements):
        return None
    return tuple(sorted(name for name in imports if name.partition(".")[0] not in sys.stdlib_module_names))


def _is_plain_binding(statement: ast.stmt, symbols: SymbolTable) -> bool:
    """Return whether `statement` at most binds names, and evaluates no expression that is likely to fail."""
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Expr(ast.Constant()):
            return True
        case ast.FunctionDef(args=arguments, decorator_list=[]):
            annotations = [argument.annotation for argument in (*arguments.args, *arguments.kwonlyargs)]
            expressions = [*arguments.defaults, *arguments.kw_defaults, *annotations, statement.returns]
            return _are_names_defined(expressions, symbols)
        case ast.ClassDef(bases=bases, body=body, decorator_list=[]):
            return _are_names_defined(bases, symbols) and all(_is_plain_binding(child, symbols) for child in body)
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
            return not any(isinstance(node, ast.Name | ast.BinOp | ast.Subscript) for node in ast.walk(value))
    return False


def _are_names_defined(expressions: Iterable[ast.expr | None], symbols: SymbolTable) -> bool:
    """Return whether every name in `expressions` is a global of the module or a builtin."""
    nodes = (node for expression in expressions if expression for node in ast.walk(expression))
    names = (node.id for node in nodes if isinstance(node, ast.Name))
    return all(symbols.binding_counts[name] or hasattr(builtins, name) for name in names)
