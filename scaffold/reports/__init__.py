"""Reading run folders. Nothing here imports torch, or executes anything from a run folder.

Start with `records.py`, which makes a record of each run. `summary.py` ranks a sweep's records, and
`versions.py` tells their code apart. `table.py` prints rows, and `page.py` is the HTML report, with `curves.py`.
"""
