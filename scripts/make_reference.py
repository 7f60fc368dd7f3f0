"""Write docs/reference.md from the docstrings of the public API.

python scripts/make_reference.py
"""

import argparse
import ast
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path

import speechmc

REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "reference.md"
HEADER = "# Reference\n\nMade from docstrings by `scripts/make_reference.py`. [Settings](settings.md) has `Settings`."
PUBLIC_NAMES = (
    "enroll",
    "identify",
    "enhance",
    "separate",
    "read_turns",
    "Stream",
    "Library",
    "Result",
    "Separation",
    "Turn",
    "Update",
    "build_kernel",
    "compose_settings",
    "SpeechMCError",
    "Capabilities",
    "Request",
    "Inference",
)
PUBLIC_LIBRARY_METHODS = ("load", "save", "editing", "remove")  # the other methods serve the engine


def format_table(key_heading: str, rows: list[list[str]]) -> str:
    """Return a Markdown table of `rows`, each a name and its description."""
    lines = [f"| {key_heading} | Meaning |", "|---|---|"]
    lines += [f"| `{name}` | {' '.join(description.split())} |" for name, description in rows]
    return "\n".join(lines)


def format_signature(name: str, member: object) -> str | None:
    """Return the signature without annotations of a function, or of a class that documents its arguments."""
    documents_constructor = inspect.isclass(member) and "Args:" in (member.__doc__ or "")
    function = vars(member)["__init__"] if documents_constructor else member
    if not inspect.isroutine(function):
        return None
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def format_section(name: str, member: object, heading_level: int) -> str:
    """Return the Markdown for `member`: heading, signature, description, arguments and example."""
    description, _, example = (inspect.getdoc(member) or "").partition("\n\nExample:\n")
    description, _, arguments = description.partition("\n\nArgs:\n")
    paragraphs = [f"{'#' * heading_level} {name}"]
    signature = format_signature(name, member)
    if signature is not None:
        paragraphs.append(signature)
    paragraphs.append(description)
    if arguments:
        entries = re.split(r"\n(?=\w)", textwrap.dedent(arguments))
        paragraphs.append(format_table("Argument", [entry.split(": ", 1) for entry in entries]))
    if example:
        paragraphs.append(f"```pycon\n{textwrap.dedent(example)}\n```")
    return "\n\n".join(paragraphs)


def is_public_method(owner: type, name: str) -> bool:
    """Return whether the method `name` of `owner` belongs in the reference."""
    if owner is speechmc.Library:
        return name in PUBLIC_LIBRARY_METHODS
    return not name.startswith("_")


def format_members(owner: type) -> list[str]:
    """Return a table of the documented fields of `owner`, and a section per documented public method."""
    definition = ast.parse(inspect.getsource(owner)).body[0]
    assert isinstance(definition, ast.ClassDef)
    field_rows = [
        [ast.unparse(field.target), ast.literal_eval(docstring.value)]
        for field, docstring in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    ]
    sections = [format_table("Field", field_rows)] if field_rows else []
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) and is_public_method(owner, node.name):
            sections.append(format_section(f"{owner.__name__}.{node.name}", getattr(owner, node.name), 3))
    return sections


def render_reference() -> str:
    """Return the Markdown of the whole reference."""
    sections = [HEADER]
    for name in PUBLIC_NAMES:
        member = getattr(speechmc, name)
        sections.append(format_section(name, member, 2))
        if inspect.isclass(member):
            sections += format_members(member)
    return "\n\n".join(sections) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=REFERENCE_PATH, help="default: docs/reference.md")
    parser.parse_args().output.write_text(render_reference(), "utf-8")


if __name__ == "__main__":
    main()
