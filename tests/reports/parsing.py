"""Reading a report, and a run's CSV, with nothing of ours."""

import csv


def rows_of(path, **cells):
    with path.open() as file:
        return [row for row in csv.DictReader(file) if cells.items() <= row.items()]


def markdown_tables(text):
    """The rows of each table, by its title."""
    tables = {}
    for section in text.split("## ")[1:]:
        title, *lines = section.splitlines()
        cells = [[cell.strip() for cell in line[1:-1].split("|")] for line in lines if line.startswith("|")]
        if cells:
            tables[title] = [dict(zip(cells[0], row, strict=True)) for row in cells[2:]]
    return tables
