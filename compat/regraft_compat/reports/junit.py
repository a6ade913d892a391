"""A report as JUnit XML: a suite for each package, and a case for each pin and release."""

from xml.etree import ElementTree

from regraft_compat.kinds import Kind
from regraft_compat.reports.document import Cell, Document, printable

_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(document: Document) -> str:
    root = ElementTree.Element("testsuites", name=document.title)
    # It fails exactly when the command does.
    elements = dict.fromkeys(("broken", "unknown", "expected", "warning"), "skipped")
    if document.exit:
        elements |= {"broken": "failure", "unknown": "error"} | (
            {"warning": "failure"} if document.is_strict else {}
        )
    for grid in document.grids:
        cases = [
            (f"{grid.package}.{v}", f"{row.name} [{v}]", cell)
            for row in grid.rows
            for v, cell in row.cells.items()
        ]
        _add_suite(root, grid.package, cases, elements)
    # What could not be checked, and a suppression that is out of date, have no cell.
    unplaced = [
        ("regraft", item.title or item.label, Cell(item.state, item.body(is_full=True)))
        for item in document.items
        if item.state == "unknown" or item.rule in (Kind.IDLE_KNOWN, Kind.IDLE_IGNORE, Kind.IDLE_BASELINE)
    ]
    _add_suite(root, "regraft", unplaced or [("regraft", "everything could be read", Cell("ok"))], elements)
    _count(root)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False)


def _add_suite(
    root: ElementTree.Element, name: str, cases: list[tuple[str, str, Cell]], elements: dict[str, str]
) -> None:
    suite = ElementTree.SubElement(root, "testsuite", name=name)
    for classname, title, cell in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=classname, name=printable(title))
        if cell.state in elements:
            text = printable(cell.message)
            ElementTree.SubElement(case, elements[cell.state], message=text.partition("\n")[0]).text = text
    _count(suite)


def _count(element: ElementTree.Element) -> None:
    for attribute, tag in {"tests": "testcase", **_COUNTS}.items():
        element.set(attribute, str(sum(1 for _ in element.iter(tag))))
