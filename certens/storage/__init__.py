"""What lets stored work go on after a kill, with nothing mixed and nothing overwritten."""

from certens.storage.files import OwnFiles, saving, whole_file, write_once

__all__ = ["OwnFiles", "saving", "whole_file", "write_once"]
