"""Whether the library will find credentials. Where it finds none, it asks the cloud's metadata service."""

import os
from collections.abc import Mapping
from typing import NamedTuple

_TRUE = ("1", "true", "on", "yes", "y")
_SWITCHES = ("skip_signature", "use_emulator", "use_azure_cli")


class _Cloud(NamedTuple):
    """`keys` gives, for each of the library's keys, its variables. Each of `enough` is a whole credential."""

    keys: Mapping[str, str]
    enough: tuple[str, ...]
    example: str


_S3 = _Cloud(
    {
        name: f"AWS_{name.upper()}"
        for name in (
            "access_key_id",
            "secret_access_key",
            "web_identity_token_file",
            "role_arn",
            "container_credentials_relative_uri",
            "container_credentials_full_uri",
            "container_authorization_token_file",
            "skip_signature",
        )
    },
    (
        "access_key_id secret_access_key",
        "web_identity_token_file role_arn",
        "container_credentials_relative_uri",
        "container_credentials_full_uri container_authorization_token_file",
        "skip_signature",
    ),
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
)
_GOOGLE_KEYS = {
    "service_account": "GOOGLE_SERVICE_ACCOUNT GOOGLE_SERVICE_ACCOUNT_PATH",
    "service_account_key": "GOOGLE_SERVICE_ACCOUNT_KEY",
    "application_credentials": "GOOGLE_APPLICATION_CREDENTIALS",
    "bearer_token": "GOOGLE_BEARER_TOKEN",
    "skip_signature": "GOOGLE_SKIP_SIGNATURE",
}
_GOOGLE = _Cloud(_GOOGLE_KEYS, tuple(_GOOGLE_KEYS), "GOOGLE_APPLICATION_CREDENTIALS")
_AZURE = _Cloud(
    {
        "account_key": "AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_ACCESS_KEY AZURE_STORAGE_MASTER_KEY",
        "sas_key": "AZURE_STORAGE_SAS_KEY AZURE_STORAGE_SAS_TOKEN",
        "token": "AZURE_STORAGE_TOKEN",
        "client_id": "AZURE_STORAGE_CLIENT_ID AZURE_CLIENT_ID",
        "client_secret": "AZURE_STORAGE_CLIENT_SECRET AZURE_CLIENT_SECRET",
        "tenant_id": "AZURE_STORAGE_TENANT_ID AZURE_STORAGE_AUTHORITY_ID AZURE_TENANT_ID AZURE_AUTHORITY_ID",
        "federated_token_file": "AZURE_FEDERATED_TOKEN_FILE",
        "use_azure_cli": "AZURE_USE_AZURE_CLI",
        "use_emulator": "AZURE_STORAGE_USE_EMULATOR",
        "skip_signature": "AZURE_SKIP_SIGNATURE",
    },
    (
        "account_key",
        "sas_key",
        "token",
        "client_id tenant_id client_secret",
        "client_id tenant_id federated_token_file",
        *_SWITCHES,
    ),
    "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
)


def missing_credentials(scheme: str, options: Mapping[str, str]) -> str | None:
    """The variables to set, unless the environment and `options`, in lower case, hold a whole credential."""
    cloud = {"s3": _S3, "gs": _GOOGLE}.get(scheme, _AZURE)
    given = set()
    for key, listed in cloud.keys.items():
        variables = listed.split()
        # An option may have a variable's name, with or without its prefix.
        names = [key, *(name.lower() for name in variables)]
        names += [
            name.removeprefix("azure_storage_").removeprefix("azure_").removeprefix("google_")
            for name in names
        ]
        values = [options[name] for name in names if name in options]
        values = values or [os.environ[name] for name in variables if name in os.environ]
        if values and all(value.lower() in _TRUE if key in _SWITCHES else value for value in values):
            given.add(key)
    is_whole = any(given.issuperset(keys.split()) for keys in cloud.enough)
    wants_machine = "managed_identity" in (
        options.get("credential_type"),
        options.get("azure_credential_type"),
        os.environ.get("AZURE_CREDENTIAL_TYPE"),
    )
    return None if is_whole and not (cloud is _AZURE and wants_machine) else cloud.example
