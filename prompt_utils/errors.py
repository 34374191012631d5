"""The two kinds of error that a user can mend."""


class SettingsError(ValueError):
    """The settings or the input as a whole are wrong: print it without a traceback and exit 2."""


class RowError(ValueError):
    """One row is bad: it is stored with this message, and the job goes on.

    Word it as `cause: detail`. Summaries count failures by the text before the first colon.
    """
