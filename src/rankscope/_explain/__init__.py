"""`rankscope explain`: from the logs and dumps of a job that ran without us, to `Evidence`.

`scanner` picks the lines worth reading, and `reader` collects what they say in an `AttemptLog`.
`accounts` sorts that by process, and `ranks` makes evidence of it, for the same detectors that
judge a live job. `explanation` runs all this.
"""


class Unreadable(Exception):
    """The input cannot be explained, for a reason that the user can mend."""
