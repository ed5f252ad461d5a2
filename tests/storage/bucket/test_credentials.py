"""Without a whole credential the library would ask a metadata service. No client is ever made here."""

import os

import pytest

from promlake.common.errors import DataDirectoryError
from promlake.storage.bucket.object_store.bucket import Bucket
from promlake.storage.bucket.settings import BucketSettings


class ClientWantedError(Exception):
    pass


@pytest.fixture
def open_bucket(monkeypatch):
    def make_no_client(*_, **__):
        raise ClientWantedError

    def open_with(scheme, given, **settings):
        """Names in capitals are variables, and the others options."""
        pairs = [
            (name, value if equals else "x")
            for name, equals, value in (w.partition("=") for w in given.split())
        ]
        for name, value in pairs:
            if name.isupper():
                monkeypatch.setenv(name, value)
        options = {name: value for name, value in pairs if not name.isupper()}
        Bucket(BucketSettings(object_store=f"{scheme}://bucket", object_store_options=options, **settings))

    monkeypatch.setattr("obstore.store.from_url", make_no_client)
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")):
            monkeypatch.delenv(name)
    return open_with


@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("s3", ""),
        ("s3", "AWS_BEARER_TOKEN_BEDROCK"),
        ("s3", "AWS_SESSION_TOKEN"),
        ("s3", "AWS_ACCESS_KEY_ID_OLD AWS_SECRET_ACCESS_KEY_OLD"),
        ("s3", "AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY="),
        ("s3", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("s3", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        ("s3", "AWS_SKIP_SIGNATURE=0"),
        ("s3", "AWS_SKIP_SIGNATURE=true skip_signature=off"),
        ("s3", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("gs", ""),
        ("gs", "GOOGLE_OAUTH_ACCESS_TOKEN GOOGLE_IMPERSONATE_SERVICE_ACCOUNT"),
        ("az", ""),
        ("az", "AZURE_OPENAI_AD_TOKEN AZURE_DEVOPS_TOKEN"),
        ("az", "AZURE_CLIENT_ID AZURE_CLIENT_SECRET"),
        ("az", "AZURE_FEDERATED_TOKEN_FILE"),
        ("az", "AZURE_USE_AZURE_CLI=no"),
        ("az", "AZURE_STORAGE_ACCOUNT_KEY AZURE_CREDENTIAL_TYPE=managed_identity"),
    ],
)
def test_no_metadata_service_is_asked_unless_that_is_allowed(open_bucket, scheme, given):
    with pytest.raises(DataDirectoryError, match="PROMLAKE_OBJECT_STORE_INSTANCE_CREDENTIALS"):
        open_bucket(scheme, given)
    with pytest.raises(ClientWantedError):
        open_bucket(scheme, given, object_store_instance_credentials=True)


@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("s3", "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_BEARER_TOKEN_BEDROCK"),
        ("s3", "access_key_id aws_secret_access_key"),
        ("s3", "AWS_WEB_IDENTITY_TOKEN_FILE AWS_ROLE_ARN"),
        ("s3", "skip_signature=True"),
        ("gs", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("gs", "service_account_path"),
        ("az", "AZURE_STORAGE_SAS_TOKEN"),
        ("az", "access_key"),
        ("az", "AZURE_CLIENT_ID AZURE_TENANT_ID AZURE_FEDERATED_TOKEN_FILE"),
    ],
)
def test_a_whole_credential_is_enough(open_bucket, scheme, given):
    with pytest.raises(ClientWantedError):
        open_bucket(scheme, given)
