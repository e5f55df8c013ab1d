"""A helpful error for a library that is not installed."""

import importlib.util


def require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"These layers need {library}. Run `pip install {library}`, or install jaxnorm with its [{library}] extra.",
            name=library,
        )
