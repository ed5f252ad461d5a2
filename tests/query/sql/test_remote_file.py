"""The file object through which DuckDB reads."""

from concurrent.futures import ThreadPoolExecutor

from promlake.query.sql.files.remote_file import RemoteFile


def test_a_thread_reads_where_it_sought_whatever_another_does_meanwhile():
    content = b"0123456789"
    file = RemoteFile(lambda method, path, start, end: content[start:end], "path", len(content))
    file.seek(2)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: (file.seek(7), file.read(2))).result() == (7, b"78")
    assert file.read(3) == b"234"
