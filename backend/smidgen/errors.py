"""The failures that Smidgen reports. Each message names the cause and is fit to show with no traceback."""


class SmidgenError(Exception):
    """Base of every failure that we can explain."""


class ConfigError(SmidgenError):
    """A config file, key or flag is wrong."""


class CheckpointError(SmidgenError):
    """The model's files are missing, damaged, or of a kind that we do not serve."""


class InvalidRequest(SmidgenError):
    """The request is wrong; other requests are unaffected."""


class NotReady(SmidgenError):
    """The model is loading, has stopped, or failed to load."""


class Overloaded(SmidgenError):
    """There is no room for the request now."""


class EngineError(SmidgenError):
    """The engine failed through no fault of the request."""
