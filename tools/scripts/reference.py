"""Writes docs/reference-cpp.md and docs/reference-python.md from the headers and the docstrings.

It fails if something public has no comment. With --check it writes nothing, and also fails if a
page is out of date.

In a header, a `//` comment above the first namespace introduces the file. Each public declaration
has a `///` comment above it or a `///<` comment behind it. An overload without one shares that of
the declaration before it. A comment that starts with "Internal:" keeps its declaration off the
page. Enumerators and special member functions may go without, and `detail` is skipped.

In Python, functions and classes have docstrings, and fields and constants have `#:` comments above
them. A function's docstring, or its class's, names each optional parameter in backticks.
"""

import argparse
import ast
import functools
import itertools
import re
import sys
import textwrap
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
HEADERS = Path("include/fsdp")
PACKAGE = Path("python/libfsdp")


@dataclass
class Entry:
    name: str
    place: str
    signatures: list[str]
    comment: str
    members: list["Entry"] = field(default_factory=list)
    #: The parameters that the comment should explain and doesn't.
    unexplained: list[str] = field(default_factory=list)


@dataclass
class Section:
    title: str
    introduction: str
    entries: list[Entry]


def fail(place: str, message: str) -> NoReturn:
    sys.exit(f"{place}: {message}")


# C++

#: The lines that are left to read, each with its file and line number.
Lines = deque[tuple[str, str]]

LITERAL_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'(?:\\.|[^'\\])'|//.*""")
FORWARD = re.compile(r"(friend )?(class|struct) [\w:]+;")
TYPE = re.compile(r"(?:template <.*> )?(class|struct|enum class) (\w+)")


def without_comment(line: str) -> str:
    return LITERAL_OR_COMMENT.sub(lambda m: "" if m[0].startswith("//") else m[0], line).rstrip()


def masked(code: str) -> str:
    """Blanks out literals and the insides of () and [], and keeps all positions."""
    code = LITERAL_OR_COMMENT.sub(lambda m: " " * len(m[0]), code)
    result, depth = "", 0
    for character in code:
        depth -= character in ")]"
        result += " " if depth else character
        depth += character in "(["
    return result


def one_line(code: str) -> str:
    return re.sub(r",? \)", ")", " ".join(code.split()).replace("( ", "("))


def take_declaration(lines: Lines) -> Lines:
    """Takes the lines of one declaration, with its body if it has one."""
    taken: Lines = deque()
    while lines:
        taken.append(lines.popleft())
        code = masked("\n".join(line for _, line in taken)).rstrip()
        if code.count("{") == code.count("}") and code.endswith((";", "}")):
            return taken
    fail(taken[0][0], "can't find the end of this declaration")


def read_declaration(lines: Lines, comment: str) -> Entry:
    place = lines[0][0]
    comment = comment or lines[-1][1].partition("///< ")[2]
    code = "\n".join(filter(None, (without_comment(line) for _, line in lines)))
    code = re.sub(r"\[\[nodiscard]] |\bfriend ", "", textwrap.dedent(code))
    head = code[: masked(code).find("{")].rstrip() if "{" in masked(code) else code.rstrip(";")

    if kind := TYPE.match(one_line(head)):
        while lines and "{" not in without_comment(lines.popleft()[1]):
            pass
        if kind[1] == "enum class":
            return Entry(kind[2], place, [code.rstrip(";")], comment, read_enumerators(lines))
        return Entry(kind[2], place, [head], comment, read_scope(lines, kind[1] == "struct"))

    outline = masked(head)
    while (shorter := re.sub(r"(?<=\w)<[^<>]*>|template <[^<>]*>", "", outline)) != outline:
        outline = shorter
    if function := re.match(r"[^=(]*?(operator\(\)|operator\b[^(]+|~?\w+)\(", outline):
        initializers = re.search(r"\s+: ", masked(head))
        signature = head[: initializers.start()] if initializers else head
        return Entry(function[1], place, [signature], comment)
    if variable := re.fullmatch(r"[\w:][\w:*& \n]*[\s:*&](\w+)(\s+=.*)?", outline, re.DOTALL):
        return Entry(variable[1], place, [code.rstrip(";")], comment)
    fail(place, "can't read this declaration")


def read_enumerators(lines: Lines) -> list[Entry]:
    entries, comment = [], []
    for place, line in lines:
        if line.strip().startswith("/// "):
            comment.append(line.strip()[4:])
        elif name := re.match(r"\s*(\w+)", line):
            if text := "\n".join(comment) or line.partition("///< ")[2]:
                entries.append(Entry(name[1], place, [name[1]], text))
            comment = []
    return entries


def needs_no_entry(entry: Entry) -> bool:
    code = one_line(entry.signatures[0])
    is_special = entry.name.startswith("~") or entry.name == "operator="
    is_special |= code.endswith(("= default", "= delete"))
    inherits_constructors = re.fullmatch(r"using .*\b(\w+)::\1", code) is not None
    is_deduction_guide = f") -> {entry.name}<" in code
    is_holder = entry.name == "TORCH_MODULE"
    return is_holder or is_special or inherits_constructors or is_deduction_guide


def read_scope(lines: Lines, is_public: bool, namespace: str = "") -> list[Entry]:
    """Reads declarations up to the brace that closes the namespace or class."""
    entries: list[Entry] = []
    comment: list[str] = []
    while lines:
        place, line = lines[0][0], lines[0][1].strip()
        if line.startswith("}"):
            lines.popleft()
            break
        if line.startswith("///"):
            comment.append(lines.popleft()[1].strip()[4:])
        elif not line or line.startswith(("//", "#include", "#pragma")) or FORWARD.fullmatch(line):
            lines.popleft()
        elif line in ("public:", "protected:", "private:"):
            is_public = lines.popleft()[1].strip() == "public:"
        elif line.startswith(("#", "/*")):
            fail(place, "can't read macros, conditionals or block comments")
        elif opened := re.fullmatch(r"namespace ([\w:]+) {", line):
            lines.popleft()
            inner = f"{namespace}{opened[1]}::"
            entries += read_scope(lines, inner.startswith("fsdp") and "detail" not in inner, inner)
        else:
            declaration, text, comment = take_declaration(lines), "\n".join(comment), []
            if is_public:
                add_entry(entries, read_declaration(declaration, text), namespace)
    return [entry for entry in entries if not entry.comment.startswith("Internal:")]


def add_entry(entries: list[Entry], entry: Entry, namespace: str) -> None:
    if not entry.comment and needs_no_entry(entry):
        return
    entry.name = namespace + entry.name
    if not entry.comment and entries and entries[-1].name == entry.name:
        entries[-1].signatures += entry.signatures
    else:
        entries.append(entry)


def read_header(path: Path) -> Section:
    text = (ROOT / path).read_text()
    top = re.split(r"^namespace ", text, flags=re.MULTILINE)[0].splitlines()
    introduction = "\n".join(line[3:] for line in top if line.startswith("//"))
    lines = deque((f"{path}:{i}", line) for i, line in enumerate(text.splitlines(), 1))
    entries = read_scope(lines, is_public=False)
    if lines:
        fail(lines[0][0], "a brace before this line closes nothing")
    return Section(f"<fsdp/{path.name}>", introduction, entries)


def cpp_sections() -> list[Section]:
    names = sorted(path.name for path in (ROOT / HEADERS).glob("*.h") if path.name != "fsdp.h")
    return [read_header(HEADERS / name) for name in ["fsdp.h", *names]]


# Python


@dataclass
class Module:
    path: Path
    lines: list[str]
    tree: ast.Module


@functools.cache
def load(name: str) -> Module:
    path = PACKAGE / f"{name}.py"
    path = path if (ROOT / path).exists() else path.with_suffix(".pyi")
    text = (ROOT / path).read_text()
    return Module(path, text.splitlines(), ast.parse(text, path))


def names_of(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return [name]
        case ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name for alias in aliases]
    return []


def public_names(body: list[ast.stmt]) -> list[str]:
    names = [n for node in body if not isinstance(node, ast.ImportFrom) for n in names_of(node)]
    return [name for name in dict.fromkeys(names) if name == "__init__" or name[0] != "_"]


def exported_names(module: Module) -> list[str]:
    for node in module.tree.body:
        if isinstance(node, ast.Assign) and names_of(node) == ["__all__"]:
            return list(ast.literal_eval(node.value))
    fail(f"{module.path}:1", "can't find __all__")


def comment_above(module: Module, node: ast.stmt) -> str:
    start = end = node.lineno - 1
    while module.lines[start - 1].strip().startswith("#:"):
        start -= 1
    return "\n".join(line.strip()[3:] for line in module.lines[start:end])


def signature_of(module: Module, node: ast.FunctionDef | ast.ClassDef) -> str:
    start = min(each.lineno for each in [node, *node.decorator_list])
    code = "\n".join(line.partition("  #")[0] for line in module.lines[start - 1 : node.end_lineno])
    return textwrap.dedent(code[: masked(code).index(":")]).replace("_C.", "")


def read_function(module: Module, node: ast.FunctionDef, entry: Entry, context: str) -> None:
    arguments = node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    options = [*positional[len(positional) - len(arguments.defaults) :], *arguments.kwonlyargs]
    explained = f"{entry.comment} {context}"
    entry.unexplained = [
        each.arg for each in options if not re.search(rf"`{each.arg}\b", explained)
    ]
    if unpacked := re.search(r"\*\*\w+: Unpack\[(\w+)]", entry.signatures[0]):
        entry.members = read_name(module, module.tree.body, unpacked[1]).members


def read_name(module: Module, body: list[ast.stmt], name: str, context: str = "") -> Entry:
    """Follows imports and aliases to the definition. `context` is the enclosing docstring."""
    nodes = [node for node in body if name in names_of(node)]
    if not nodes:
        fail(f"{module.path}:1", f"can't find the definition of {name}")
    node = nodes[-1]
    entry = Entry(name, f"{module.path}:{node.lineno}", [name], comment_above(module, node))
    match node:
        case ast.ImportFrom(level=1, module=str(source)):
            return read_name(load(source), load(source).tree.body, name, context)
        case ast.Assign(value=ast.Attribute(value=ast.Name(id="_C"), attr=target)):
            return read_name(load("_C"), load("_C").tree.body, target, context)
        case ast.Assign(value=ast.Name(id=target)):
            is_public = not target.startswith("_")
            aliased = read_name(module, body, target, context).comment
            entry.comment = f"Another name for `{target}`." if is_public else aliased
        case ast.AnnAssign():
            entry.signatures = [ast.unparse(node)]
        case ast.FunctionDef() | ast.ClassDef():
            entry.signatures = [signature_of(module, node)]
            entry.comment = ast.get_docstring(node) or ""
            if isinstance(node, ast.FunctionDef):
                read_function(module, node, entry, context)
            else:
                members = public_names(node.body)
                entry.members = [read_name(module, node.body, m, entry.comment) for m in members]
    return entry


def read_exports(title: str, names: dict[str, Module]) -> list[Entry]:
    entries = []
    for name in sorted(names, key=str.lower):
        # The package's docstring explains `world` for all functions.
        entries.append(read_name(names[name], names[name].tree.body, name, "`world`"))
        entries[-1].name = f"{title}.{name}"
    return entries


def python_sections() -> list[Section]:
    package, exports = load("__init__"), load("_exports")
    submodules = sorted(path.stem for path in (ROOT / PACKAGE).glob("[!_]*.py"))
    names = dict.fromkeys(public_names(package.tree.body), package)
    names |= {name: exports for name in exported_names(exports) if name not in submodules}
    sections = [
        Section("", ast.get_docstring(package.tree) or "", []),
        Section("libfsdp", "", read_exports("libfsdp", names)),
    ]
    for name in submodules:
        title, module = f"libfsdp.{name}", load(name)
        entries = read_exports(title, dict.fromkeys(exported_names(module), module))
        sections.append(Section(title, ast.get_docstring(module.tree) or "", entries))
    return sections


# The pages


def faults_in(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        if not entry.comment:
            yield f"{entry.place}: {entry.name} has no comment"
        for option in entry.unexplained:
            yield f"{entry.place}: the docstring of {entry.name} doesn't explain `{option}`"
        yield from faults_in(entry.members)


def member_list(members: list[Entry]) -> str:
    items = []
    for member in members:
        signatures = "<br>\n  ".join(f"`{one_line(each)}`" for each in member.signatures)
        text = "\n\n".join(filter(None, [member.comment, member_list(member.members)]))
        items.append(f"- {signatures}<br>\n{textwrap.indent(text, '  ')}".rstrip())
    return "\n".join(items)


def page(title: str, source: Path, language: str, sections: list[Section]) -> str:
    """The first section introduces the page."""
    index, body = ["| In | Names |", "|---|---|"], []
    anchors: Counter[str] = Counter()

    def add_heading(level: str, heading: str, label: str) -> str:
        """Returns a link to it. Markdown viewers number the anchors that repeat."""
        body.append(f"{level} `{heading}`")
        anchor = re.sub(r"[^\w-]", "", heading.lower())
        suffix = f"-{anchors[anchor]}" if anchors[anchor] else ""
        anchors[anchor] += 1
        return f"[`{label}`](#{anchor}{suffix})"

    for section in sections[1:]:
        link, links = add_heading("##", section.title, section.title), []
        body.append(section.introduction)
        for name, overloads in itertools.groupby(section.entries, lambda entry: entry.name):
            links.append(add_heading("###", name, re.split("[.:]", name)[-1]))
            for entry in overloads:
                code = "\n".join(entry.signatures)
                body += [f"```{language}\n{code}\n```", entry.comment, member_list(entry.members)]
        index.append(f"| {link} | {', '.join(links)} |")
    note = f"`tools/scripts/reference.py` writes this page from `{source}`, so make changes there."
    parts = [f"# {title}", note, sections[0].introduction, "\n".join(index), *body]
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="compare the pages, and write nothing")
    check = parser.parse_args().check
    faults: list[str] = []
    for language, title, source, sections in [
        ("cpp", "C++ reference", HEADERS, cpp_sections()),
        ("python", "Python reference", PACKAGE, python_sections()),
    ]:
        faults += [fault for section in sections for fault in faults_in(section.entries)]
        name, text = f"docs/reference-{language}.md", page(title, source, language, sections)
        path = ROOT / name
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            faults.append(f"{name} is out of date. Run: python3 tools/scripts/reference.py")
    for fault in dict.fromkeys(faults):
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
