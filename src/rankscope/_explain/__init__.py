"""`rankscope explain`: from the logs and dumps of a job that ran without us, to `Evidence`.

`scanner` picks the lines worth reading, and `reader` collects what they say in an `AttemptLog`.
`ranks` makes evidence of that, for the same detectors that judge a live job.
"""


class Unreadable(Exception):
    """The input cannot be explained, for a reason that the user can mend."""
