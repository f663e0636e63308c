from tests.prepare.conftest import _in_an_empty_folder, bpe_file, corpus  # noqa: F401
