"""Every type that crosses a process, a file or a layer: all that rankscope knows about a job.

`parts` has what each probe reports, and `messages` and `nodes` how that travels. `evidence` is
what the detectors are given, and `finding` and `verdict` what they answer.
`command` and `command_parent` have the messages of `rankscope exec` and `watch()`.
`codec` turns any of them into JSON, and back.
"""
