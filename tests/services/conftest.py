import os
import uuid
from unittest import mock

import pytest

from tools.s3_server import BUCKET, Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    with mock.patch.dict(os.environ, server.environment):
        os.environ.pop("AWS_ENDPOINT_URL_S3", None)
        yield server
    server.stop()


@pytest.fixture
def url(server):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/run é"
