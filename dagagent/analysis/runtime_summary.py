"""Summarizes the imports and global names of a module, for the analysis of what happens after Airflow's parse.

A reference has the syntax of an entry point:

- `a.b:c` is what `from a.b import c` binds. A relative import keeps its leading dots.
- `a.b:` is the module `a.b`.
- `:c.d` is the expression `c.d` in the module's own namespace.

The index has a summary for each file, so each list is stored as one string, with spaces as separators.
"""

import ast
import sys
from collections.abc import Iterable, Iterator

from msgspec import Struct

from dagagent.analysis import file_access
from dagagent.analysis.scopes import SymbolTable, truncate_dotted_name

_BLOCK_FIELD_NAMES = ("body", "handlers", "orelse", "finalbody", "cases")
_IMPORT_ERROR_NAMES = frozenset({"ImportError", "ModuleNotFoundError"})


class RuntimeSummary(Struct, frozen=True, omit_defaults=True, gc=False):
    """The required imports and the global names of one module. None of them is a dependency of a parse."""

    function_imports: str = ""
    """The references that function bodies import, except those from Airflow and the standard library."""
    top_level_imports: str = ""
    """The same for the top-level code. Empty for a DAG file, where a failing import is an import error."""
    bindings: str = ""
    """`name=reference` for each import, alias and base class, and `name=` for any other global name.

    Empty for a DAG file that has no `subclass_names`.
    """
    subclass_names: str = ""
    """The global classes that have a base class."""


def summarize_runtime(symbols: SymbolTable, source: bytes, *, is_dag_file: bool) -> RuntimeSummary:
    """Return the summary of the module that has `source` and `symbols`. It is shorter if `is_dag_file`."""
    function_imports: set[str] = set()
    top_level_imports: set[str] = set()
    has_import_calls = b"import_module" in source or b"__import__" in source
    for node, is_in_function in _iter_required_nodes(symbols.statements, includes_expressions=has_import_calls):
        references = function_imports if is_in_function else top_level_imports
        references.update(filter(_may_be_local_module, _list_imported_references(node, symbols)))

    statements = list(_iter_global_statements(symbols.statements))
    subclass_names = {node.name for node in statements if isinstance(node, ast.ClassDef) and node.bases}
    bindings = (f"{name}={reference}" for node in statements for name, reference in _iter_bindings(node))
    return RuntimeSummary(
        function_imports=join_words(function_imports),
        top_level_imports="" if is_dag_file else join_words(top_level_imports),
        bindings="" if is_dag_file and not subclass_names else join_words(bindings),
        subclass_names=join_words(subclass_names),
    )


def join_words(words: Iterable[str]) -> str:
    """Return the distinct `words` in the format of the fields of `RuntimeSummary`."""
    return " ".join(sorted(set(words)))


def _may_be_local_module(reference: str) -> bool:
    package = reference.partition(":")[0].partition(".")[0]
    return package != "airflow" and package not in sys.stdlib_module_names


def _iter_required_nodes(statements: list[ast.stmt], *, includes_expressions: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Yield each node in which a missing module is an error, and whether it is in a function."""
    stack: list[tuple[ast.AST, bool]] = [(statement, False) for statement in statements]
    while stack:
        node, is_in_function = stack.pop()
        yield node, is_in_function
        children: Iterable[ast.AST]
        match node:
            case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING")):
                children = node.orelse
            case ast.Try() if any(map(_ignores_import_error, node.handlers)):
                children = [*node.handlers, *node.orelse, *node.finalbody]
            case _:
                children = ast.iter_child_nodes(node) if includes_expressions else _list_block_children(node)
        is_in_function |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        stack += [(child, is_in_function) for child in children]


def _list_block_children(node: ast.AST) -> list[ast.AST]:
    """Return the statements and clauses directly in the statement or clause `node`."""
    return [child for field_name in _BLOCK_FIELD_NAMES for child in getattr(node, field_name, ())]


def _ignores_import_error(handler: ast.ExceptHandler) -> bool:
    """Return whether `handler` names an import error and raises nothing, so that the import is optional."""
    caught_names = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)} if handler.type else ()
    is_caught = not _IMPORT_ERROR_NAMES.isdisjoint(caught_names)
    return is_caught and not any(isinstance(statement, ast.Raise) for statement in handler.body)


def _list_imported_references(node: ast.AST, symbols: SymbolTable) -> list[str]:
    match node:
        case ast.Import(aliases):
            return [f"{truncate_dotted_name(alias.name)}:" for alias in aliases]
        case ast.ImportFrom():
            return [reference for _, reference in _iter_bindings(node)]
        case ast.Call() if module_name := file_access.get_constant_import(node, symbols):
            is_valid = all(part.isidentifier() for part in module_name.split("."))
            return [f"{truncate_dotted_name(module_name)}:"] if is_valid else []
    return []


def _iter_global_statements(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """Yield `statements` and the statements in their blocks, except in the bodies of functions and classes."""
    stack: list[ast.AST] = [*statements]
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            stack += _list_block_children(node)


def _iter_bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each name that the statement `node` binds, with a reference to its value or its base class, if any."""
    match node:
        case ast.Import(aliases):
            for alias in aliases:
                module_name = truncate_dotted_name(alias.name) if alias.asname else alias.name.partition(".")[0]
                yield alias.asname or module_name, f"{module_name}:"
        case ast.ImportFrom(module, aliases, level):
            for alias in aliases:
                yield alias.asname or alias.name, f"{'.' * level}{truncate_dotted_name(module or '')}:{alias.name}"
        case ast.ClassDef(name, bases) if bases:
            yield from ((name, _get_local_reference(base)) for base in bases)
        case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            yield name, ""
        case ast.Assign([ast.Name(name), *_], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            yield name, _get_local_reference(value)


def _get_local_reference(node: ast.expr) -> str:
    """Return the reference for `node` if it is a dotted name, with or without type arguments, else an empty string."""
    node = node.value if isinstance(node, ast.Subscript) else node
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return ":" + truncate_dotted_name(".".join([node.id, *reversed(attributes)])) if isinstance(node, ast.Name) else ""
