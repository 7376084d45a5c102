"""Imported by the tests' fork server: one small run, after which no fork has anything left to import."""

import contextlib
import io
import tempfile

from tests.runs import tiny

with (
    tempfile.TemporaryDirectory() as folder,
    contextlib.chdir(folder),
    contextlib.redirect_stdout(io.StringIO()),
    contextlib.redirect_stderr(io.StringIO()),
):
    tiny.make_study()
    tiny.certify("--limit 1")
