"""The one reader of runs. `top`, `report`, `compare`, `logs` and the page are views of it.

`directories` finds the journals, `runs` groups them into runs, and `processes` reads what one
process wrote. `series` adds up a process's metrics. `moments` gives those totals over time, and
`measurements` gives the final ones of a whole job.
"""
