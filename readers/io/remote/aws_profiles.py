"""The profiles that `aws configure` writes. obstore itself reads only the environment and the machine's role."""

import configparser
import os
from datetime import timedelta
from typing import Any

from blobflow.proto.errors import Unsupported
from blobflow.readers.io.byte_source import Unreachable

_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_")
_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_INDIRECT = ("role_arn", "sso_session", "sso_start_url", "login_session", "credential_process")
_RENEWAL = timedelta(minutes=9)  # botocore's credentials last for at least ten


def s3_options() -> dict[str, Any]:
    """Returns the keywords for obstore's S3Store, for what the environment does not say itself."""
    if any(name.startswith(_CREDENTIAL_VARIABLES) for name in os.environ):
        return {}
    name = os.environ.get("AWS_PROFILE") or "default"
    profile = _section("AWS_CONFIG_FILE", "config", name if name == "default" else f"profile {name}")
    profile |= _section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name)
    if not profile and name != "default":
        raise Unreachable(f'AWS_PROFILE is "{name}", but there is no such profile')
    options: dict[str, Any] = {}
    if "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & os.environ.keys():
        options["region"] = profile["region"]
    if "endpoint_url" in profile and not any(name.startswith("AWS_ENDPOINT") for name in os.environ):
        options["endpoint"] = profile["endpoint_url"]
    if any(key in profile for key in _INDIRECT):
        return options | {"credential_provider": _provider(name)}
    if _KEYS[0] in profile:
        return options | {key.removeprefix("aws_"): profile[key] for key in _KEYS if key in profile}
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        options["skip_signature"] = True  # or the library would ask the metadata service all the same
    return options


def _section(variable: str, file_name: str, section: str) -> dict[str, str]:
    path = os.path.expanduser(os.environ.get(variable) or f"~/.aws/{file_name}")
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # its text quotes the line, which may be a key
        raise Unreachable(f"cannot read {path}: it is not a file of AWS profiles") from None
    return dict(parser[section]) if section in parser else {}


def _provider(name: str) -> Any:
    try:
        import botocore.exceptions
        import botocore.session
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise Unsupported(
            f'the AWS profile "{name}" has no keys of its own, so it needs boto3', "pip install boto3"
        ) from None
    try:
        return Boto3CredentialProvider(botocore.session.Session(), ttl=_RENEWAL)
    except botocore.exceptions.BotoCoreError as error:
        raise Unreachable(f'the AWS profile "{name}" gives no credentials ({type(error).__name__})') from None
