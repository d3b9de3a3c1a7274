"""The `images` key of muster.yml."""

from __future__ import annotations

from muster.config.keys import VARIABLE, WORDS, Schema, flag, listing, mapping, record, text

_HOST = r"(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+|[a-z0-9-]+(?=:))(:[0-9]+)?"
_PART = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"

_NAME: Schema = {
    "type": "string",
    "maxLength": 60,
    "pattern": r"^[a-z0-9]+([_-][a-z0-9]+)*$",
    "patternErrorMessage": "an image's name has lower-case letters and digits, with single - or _ between them",
}
_REPLACED: Schema = {
    **WORDS,
    "pattern": f"^({_HOST}/)?{_PART}(/{_PART})*$",
    "patternErrorMessage": "give an image's name without its tag or digest, as in ghcr.io/my-org/trainer",
}

BUILD = record(
    "An image.",
    {
        "dockerfile": text("The Dockerfile. Default: `Dockerfile` in the context."),
        "context": text("The folder that the build sees.", default="."),
        "args": mapping("Build arguments. With a matrix value in them, the image is built once for each value."),
        "target": text("The stage to build."),
        "platform": text("The nodes' platform, as in `linux/amd64`. Default: the builder's."),
        "secrets": mapping("`{ID: SECRET_NAME}`, for `RUN --mount=type=secret,id=ID`.", VARIABLE),
        "cache": flag("Keep the layers in the registry for the next build.", default=True),
        "replaces": listing("Public images that this one stands in for, whatever their tag.", _REPLACED),
    },
)

REGISTRY_KEYS: dict[str, Schema] = {
    "registry": text(
        "Where images are pushed: a host, and perhaps a path.",
        pattern=f"^{_HOST}(/{_PART})*/?$",
        patternErrorMessage="give a host and perhaps a path, in lower case and without https://, as in ghcr.io/my-org",
    ),
    "credentials": record(
        "Log in with these secrets. ECR, ACR, Artifact Registry and GHCR need none.",
        {
            "username": {**VARIABLE, "description": "The name of the secret that holds the user name."},
            "password": {**VARIABLE, "description": "The name of the secret that holds the password or token."},
        },
        required=["username", "password"],
    ),
    "pull-secret": flag("Give the job's pods the registry's login, in a Secret that ends with the lane.", default=True),
}

IMAGES = record(
    "Images that are built from the commit under test, before any node is requested.",
    REGISTRY_KEYS | {"build": mapping("Images by name.", BUILD, propertyNames=_NAME, minProperties=1)},
    required=["registry", "build"],
)
