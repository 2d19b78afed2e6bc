"""The server's settings, which are read from environment variables and validated at startup."""

import ipaddress
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    Field,
    HttpUrl,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from dagagent import environment, paths
from dagagent.errors import ApiError, ConfigurationError
from dagagent.paths import DagPath

MiB = 1 << 20
Size = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
MAX_EXPANSION_COUNT = 10
"""The number of times that `$VARS` and `~` are expanded in one of Airflow's options."""
SECRET_FIELD_NAMES = ("password", "tokens", "airflow_password")
"""The fields that can also be read from a file, by appending `_FILE` to the name of their variable."""


def _define_field(variable_name: str, default: object, description: str) -> Any:
    """Return a field that is read from the environment variable `variable_name`."""
    return Field(default, validation_alias=variable_name, description=description)


class Token(BaseModel, extra="forbid", frozen=True):
    """A bearer token and its permissions: one entry of `DAGAGENT_TOKENS`."""

    name: str = Field(min_length=1)
    token: SecretStr = Field(min_length=1)
    prefix: DagPath = paths.ROOT
    read_only: bool = False

    @field_validator("prefix", mode="before")
    @classmethod
    def _parse_prefix(cls, value: object) -> DagPath:
        # An unset variable in a template produces an empty value, which must not grant access to all files.
        if not isinstance(value, str) or not value.strip():
            raise ValueError('must name a directory; for the whole dags directory, use "/" or omit `prefix`')
        try:
            return paths.parse_prefix(value)
        except ApiError as error:
            raise ValueError(error.failure.problems[0].message) from None


class Settings(BaseSettings):
    """All settings of the server. The variables that start with `AIRFLOW__` are Airflow's own options.

    The validators, the callers of `format_limit` and `airflow/config.py` refer to fields by strings, so mypy does not
    detect an incomplete rename.
    """

    model_config = SettingsConfigDict(env_ignore_empty=True, frozen=True, extra="ignore")

    # Server
    dags_folder: Path = _define_field("AIRFLOW__CORE__DAGS_FOLDER", "./dags", "Path of the dags directory")
    address: str = _define_field("DAGAGENT_SERVER_ADDRESS", environment.DEFAULT_ADDRESS, "Listen address")
    username: str = _define_field("_AIRFLOW_WWW_USER_USERNAME", environment.DEFAULT_USERNAME, "Basic auth username")
    password: SecretStr | None = _define_field("_AIRFLOW_WWW_USER_PASSWORD", None, "Basic auth password")
    tokens: Annotated[list[Token], NoDecode] = _define_field("DAGAGENT_TOKENS", [], "Bearer tokens, as JSON")
    tls_cert: Path | None = _define_field("DAGAGENT_TLS_CERT", None, "PEM certificate chain for HTTPS")
    tls_key: Path | None = _define_field("DAGAGENT_TLS_KEY", None, "PEM private key for HTTPS")

    # Connection to Airflow
    airflow_url: HttpUrl | None = _define_field("DAGAGENT_AIRFLOW_URL", None, "Airflow's base URL")
    airflow_username: str | None = _define_field("DAGAGENT_AIRFLOW_USERNAME", None, "Username for Airflow's API")
    airflow_password: SecretStr | None = _define_field("DAGAGENT_AIRFLOW_PASSWORD", None, "Password for Airflow's API")
    bundle: str = _define_field("DAGAGENT_AIRFLOW_BUNDLE", "dags-folder", "Name of the DAG bundle on Airflow 3")
    airflow_dags_folder: str | None = _define_field(
        "DAGAGENT_AIRFLOW_DAGS_FOLDER", None, "Path at which Airflow 2 mounts the dags directory"
    )

    # Airflow's options. A numeric suffix is the major version of Airflow that has the option.
    update_interval: Seconds = _define_field(
        "AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL", 30, "Minimum interval between updates of a serialized DAG"
    )
    fetch_interval: Seconds = _define_field(
        "AIRFLOW__CORE__MIN_SERIALIZED_DAG_FETCH_INTERVAL", 10, "Time for which the Airflow 2 webserver caches a DAG"
    )
    safe_mode: bool = _define_field("AIRFLOW__CORE__DAG_DISCOVERY_SAFE_MODE", True, "Safe mode of DAG discovery")
    ignore_syntax: Literal["glob", "regexp"] | None = _define_field(
        "AIRFLOW__CORE__DAG_IGNORE_FILE_SYNTAX", None, "Pattern syntax of .airflowignore"
    )
    parse_timeout_3: Seconds = _define_field(
        "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT", 50, "Timeout for parsing one file on Airflow 3"
    )
    parse_timeout_2: Seconds = _define_field(
        "AIRFLOW__CORE__DAG_FILE_PROCESSOR_TIMEOUT", 50, "Timeout for parsing one file on Airflow 2"
    )
    scan_interval_3: Seconds = _define_field(
        "AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL", 300, "Interval between scans for new files on Airflow 3"
    )
    scan_interval_2: Seconds = _define_field(
        "AIRFLOW__SCHEDULER__DAG_DIR_LIST_INTERVAL", 300, "Interval between scans for new files on Airflow 2"
    )

    # Limits
    max_file_size: Size = _define_field("DAGAGENT_MAX_FILE_SIZE", 64 * MiB, "Maximum size of a file")
    max_source_size: Size = _define_field("DAGAGENT_MAX_SOURCE_SIZE", 8 * MiB, "Maximum size of a Python source file")
    max_archive_size: Size = _define_field("DAGAGENT_MAX_ARCHIVE_SIZE", 512 * MiB, "Maximum extracted archive size")
    max_archive_members: int = _define_field("DAGAGENT_MAX_ARCHIVE_MEMBERS", 50_000, "Maximum members per archive")
    max_staging_size: Size = _define_field("DAGAGENT_MAX_STAGING_SIZE", 1024 * MiB, "Disk quota for request bodies")
    max_check_memory: Size = _define_field("DAGAGENT_MAX_CHECK_MEMORY", 2048 * MiB, "Memory limit for checking a file")
    compile_timeout: Seconds = _define_field("DAGAGENT_COMPILE_TIMEOUT", 120, "Timeout for compiling one file")
    body_timeout: Seconds = _define_field("DAGAGENT_BODY_TIMEOUT", 60, "Idle timeout for reading a request body")
    max_wait: Seconds = _define_field(
        "DAGAGENT_MAX_WAIT", 600, "Maximum `wait`, and time until which an undo can occur"
    )
    history_versions: int = _define_field("DAGAGENT_HISTORY_VERSIONS", 10, "Maximum earlier versions per path")
    history_changes: int = _define_field("DAGAGENT_HISTORY_CHANGES", 50_000, "Maximum entries in the change log")
    history_size: Size = _define_field("DAGAGENT_HISTORY_SIZE", 512 * MiB, "Maximum total size of the history")

    @classmethod
    def from_environment(cls) -> Self:
        """Return the settings from the environment and from the secret files that it names.

        Raises `ConfigurationError` for the first invalid setting.
        """
        secret_variables = map(get_variable_name, SECRET_FIELD_NAMES)
        secrets: dict[str, Any] = {name: environment.read_variable(name) for name in secret_variables}
        try:
            return cls(**{name: value for name, value in secrets.items() if value})
        except ValidationError as error:
            raise ConfigurationError(_format_validation_error(error)) from None

    @property
    def airflow_credentials(self) -> tuple[str, str]:
        """The username and password for Airflow's API. Each defaults to the agent's own Basic auth setting."""
        username = self.airflow_username or self.username
        password = self.airflow_password or self.password
        return username, password.get_secret_value() if password else ""

    def format_limit(self, field_name: str) -> str:
        """Return "the limit of VALUE (VARIABLE)" for the field `field_name`, for use in a message."""
        value = getattr(self, field_name)
        formatted_value = value.human_readable(separator=" ") if isinstance(value, ByteSize) else f"{value:g}"
        return f"the limit of {formatted_value} ({get_variable_name(field_name)})"

    @field_validator("*", mode="before")
    @classmethod
    def _expand_airflow_option(cls, value: object, info: ValidationInfo) -> object:
        """Return `value` as Airflow interprets it, if the field is one of Airflow's options.

        Airflow expands `$VARS` and `~` repeatedly, until the value is stable. A trailing `#` comment is removed, except
        from `dags_folder`.
        """
        if not isinstance(value, str) or not get_variable_name(str(info.field_name)).startswith("AIRFLOW__"):
            return value
        for _ in range(MAX_EXPANSION_COUNT):
            value = os.path.expanduser(os.path.expandvars(value))
        return value if info.field_name == "dags_folder" else value.partition("#")[0].strip()

    @field_validator("dags_folder")
    @classmethod
    def _make_path_absolute(cls, directory: Path) -> Path:
        return directory.absolute()

    @field_validator("address")
    @classmethod
    def _validate_address(cls, address: str) -> str:
        environment.split_address(address)
        return address

    @field_validator("max_archive_members", "history_versions", "history_changes", "body_timeout", "compile_timeout")
    @classmethod
    def _require_positive_value(cls, value: float) -> float:
        if value <= 0:
            raise ValueError("must be greater than 0")
        return value

    @field_validator("airflow_url")
    @classmethod
    def _validate_airflow_url(cls, url: HttpUrl | None) -> HttpUrl | None:
        if url and (url.username or url.password or url.query or url.fragment):
            raise ValueError(
                "must not contain credentials, a query or a fragment; "
                "set the credentials in DAGAGENT_AIRFLOW_USERNAME and DAGAGENT_AIRFLOW_PASSWORD"
            )
        return url

    @field_validator("tokens", mode="before")
    @classmethod
    def _decode_tokens(cls, value: object) -> object:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError('must be a JSON list like [{"name": "ci", "token": "…"}]') from None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        distinct_tokens = {token.token.get_secret_value() for token in self.tokens}
        if len(distinct_tokens) < len(self.tokens):
            raise ValueError("DAGAGENT_TOKENS: two entries have the same token")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("DAGAGENT_TLS_CERT and DAGAGENT_TLS_KEY: set both or neither")
        has_credentials = self.password or self.tokens
        if not has_credentials and not _is_loopback(environment.split_address(self.address)[0]):
            raise ValueError(
                "_AIRFLOW_WWW_USER_PASSWORD: set this variable or DAGAGENT_TOKENS to listen on an address other than "
                "loopback, because anyone who can upload a file can run code in Airflow"
            )
        return self


def get_variable_name(field_name: str) -> str:
    """Return the name of the environment variable for the field `field_name` of `Settings`."""
    return str(Settings.model_fields[field_name].validation_alias)


def _format_validation_error(error: ValidationError) -> str:
    """Return the location and message of the first error in `error`, without the input, which may be a secret.

    `str(error)` quotes the input. The location can contain input too, as an unknown key of a token, so only list
    indexes and declared names are included.
    """
    first_error = error.errors()[0]
    declared_names = {*Token.model_fields, *map(get_variable_name, Settings.model_fields)}
    location = ".".join(str(part) for part in first_error["loc"] if isinstance(part, int) or part in declared_names)
    message = first_error["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
