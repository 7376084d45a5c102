from tests.runs.tiny import study as study
