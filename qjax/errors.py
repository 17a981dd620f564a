"""The bases of everything that qjax raises or warns about."""


class QjaxError(Exception):
    """Something is wrong with a model, a file or an argument. The message names the cause and a way out."""


class QjaxWarning(UserWarning):
    """Something works, but probably not as well as intended."""
