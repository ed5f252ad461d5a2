"""Writers and query nodes on one bucket, in this process or as servers."""

import glob
from contextlib import ExitStack

from promlake.common.units import HOUR_MS, MINUTE_MS
from promlake.storage.bucket.query_node.merged_store import MergedStore
from promlake.storage.bucket.settings import BucketSettings
from tests.storage.helpers import MIDNIGHT_MS, open_store, series
from tests.support.server import Server


def hours_of(metric, hours, nodes=range(3), value=1.0):
    return [
        (series(metric, node=node), MIDNIGHT_MS + hour * HOUR_MS + minute * MINUTE_MS, value + node)
        for hour in hours
        for node in nodes
        for minute in range(0, 60, 10)
    ]


def files_in(folder, pattern):
    """Unlike `Path.glob`, this takes no notice of folders that a server removes meanwhile."""
    return glob.glob(pattern, root_dir=folder)


def lake_settings(bucket, **settings):
    return BucketSettings(**{"object_store": f"file://{bucket}", "object_cache_size": 0, **settings})


def open_writer(directory, bucket, name="main", **settings):
    """It keeps no uploaded file on its disk."""
    return open_store(directory, lake=lake_settings(bucket, writer_id=name), **settings)


def open_lake(directory, bucket, *names):
    """A view of the bucket alone."""
    return MergedStore(lake_settings(bucket, retired_writers=names or ("main",)), directory)


def start_together(stack, *servers):
    for server in servers:
        stack.callback(server.stop)
        server.start(wait=False)
    for server in servers:
        server.wait_until_ready()
    return servers


class Cluster(ExitStack):
    """Starts servers on one bucket, and stops them all at the end."""

    def __init__(self, folder, url=None, env=None):
        super().__init__()
        self.folder, self.bucket = folder, folder / "bucket"
        self.flags = [
            "--object-store",
            url or f"file://{self.bucket}",
            "--retention",
            "0",
            "--enable-admin-api",
        ]
        self._env = env

    def server(self, directory, *flags, **options):
        """Not yet started."""
        server = Server(self.folder / directory, *self.flags, *flags, env=self._env, **options)
        self.callback(server.stop)
        return server

    def writer(self, name, *flags, **options):
        return self.server(name, "--writer-id", name, *flags, **options).start()

    def query_node(self, *flags, directory="query", **options):
        return self.server(directory, "--role", "query", *flags, **options).start()
