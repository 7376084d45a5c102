"""`certens reference`, under the name that Cohen et al.'s program has (locuslab/smoothing)."""

import sys
from collections.abc import Sequence

from certens import cli


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.main(["reference", *(sys.argv[1:] if arguments is None else arguments)])


if __name__ == "__main__":
    sys.exit(main())
