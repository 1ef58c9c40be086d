"""Joins `function/compactor/` into the one file that an admin pastes."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from sys import stdlib_module_names

FUNCTION_ID = "context_compactor"
CHECKOUT = Path(__file__).parents[2]
SOURCE = CHECKOUT / "function" / "compactor"
GENERATED = CHECKOUT / "function" / f"{FUNCTION_ID}.py"
# Open WebUI replaces these blindly, inside strings and comments too.
REWRITTEN_BY_HOST = re.compile(r"from (?:utils|apps|main|config)")


def function_text() -> str:
    """The generated file: the checkout's, else the copy in the wheel."""
    path = GENERATED if SOURCE.is_dir() else Path(__file__).parent / "data" / GENERATED.name
    return path.read_text(encoding="utf-8")


def frontmatter(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+): (.+)$", text.split('"""')[1], re.MULTILINE))


def function_form(text: str, function_id: str = FUNCTION_ID) -> dict[str, object]:
    """What the host's API takes; Admin > Functions > Import takes a list of these."""
    about = frontmatter(text) if text.startswith('"""') else {}
    meta = {"description": about.get("description", ""), "manifest": about}
    return {"id": function_id, "name": about.get("title", function_id), "content": text, "meta": meta}


def bundle(source: Path = SOURCE) -> str:
    imports: dict[str, set[str]] = defaultdict(set)
    names: Counter[str] = Counter()
    sections = []
    for path in _in_import_order(source / "filter.py", set()):
        text = path.read_text(encoding="utf-8")
        tree = ast.parse(text)
        statements = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in statements:
            if isinstance(node, ast.Import) or not node.level:
                imports[getattr(node, "module", "")] |= {ast.unparse(alias) for alias in node.names}
        names.update(name for node in tree.body for name in _names_defined(node))
        about = "".join(f"\n# {line}".rstrip() for line in (ast.get_docstring(tree) or "").splitlines())
        code = "\n".join(text.splitlines()[(statements or tree.body[:1])[-1].end_lineno :]).strip()
        sections.append(f"# ---- {path.relative_to(source).as_posix()}{about}\n\n{code}\n")

    if twice := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"The joined file has one namespace, and these are defined twice: {', '.join(twice)}")
    header = (source / "__init__.py").read_text(encoding="utf-8")
    notice = (
        "# Generated from function/compactor/ by `compactor build`. To read it from the top, start at `class Filter`."
    )
    joined = "\n\n".join([f"{header}\n{notice}\n\n{_import_block(imports)}", *sections])
    if phrase := REWRITTEN_BY_HOST.search(joined):
        raise ValueError(f"Open WebUI would rewrite the words '{phrase[0]}'")
    # Open WebUI loads several copies of this text for each request, and one wider character doubles their size.
    return joined.encode("ascii", "backslashreplace").decode()


def _in_import_order(path: Path, seen: set[Path]) -> Iterator[Path]:
    if path in seen:
        return
    seen.add(path)
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            module = path.parents[node.level - 1].joinpath(*node.module.split("."))
            yield from _in_import_order(module.with_suffix(".py"), seen)
    yield path


def _names_defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _import_block(imports: dict[str, set[str]]) -> str:
    lines = [f"import {name}" for name in sorted(imports.pop("", ()))]
    lines += [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(imports.items())]
    standard = [line for line in lines if re.split(r"[ .]", line)[1] in stdlib_module_names]
    return "\n".join([*standard, "", *(line for line in lines if line not in standard)]) + "\n"
