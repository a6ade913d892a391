"""A report as JUnit XML: a suite for each package, and a case for each pin and release."""

from xml.etree import ElementTree

from regraft_compat.reports.document import Cell, Document, printable

_ELEMENTS = {"broken": "failure", "unknown": "error", "expected": "skipped", "warning": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(document: Document) -> str:
    root = ElementTree.Element("testsuites", name=document.title)
    for grid in document.grids:
        cases = [
            (f"{grid.package}.{v}", f"{row.name} [{v}]", cell)
            for row in grid.rows
            for v, cell in row.cells.items()
        ]
        _add_suite(root, grid.package, cases)
    # What could not be checked at all has no cell, and must still fail the suite.
    unplaced = [
        ("regraft", item.title, Cell("unknown", item.text))
        for item in document.items
        if item.state == "unknown"
    ]
    _add_suite(root, "regraft", unplaced or [("regraft", "everything could be read", Cell("ok"))])
    _count(root)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False)


def _add_suite(root: ElementTree.Element, name: str, cases: list[tuple[str, str, Cell]]) -> None:
    suite = ElementTree.SubElement(root, "testsuite", name=name)
    for classname, title, cell in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=classname, name=printable(title))
        if cell.state in _ELEMENTS:
            text = printable(cell.message)
            ElementTree.SubElement(case, _ELEMENTS[cell.state], message=text.partition("\n")[0]).text = text
    _count(suite)


def _count(element: ElementTree.Element) -> None:
    for attribute, tag in {"tests": "testcase", **_COUNTS}.items():
        element.set(attribute, str(sum(1 for _ in element.iter(tag))))
