"""Makes reports from a run folder, for a terminal and for a browser.

`nodes.py` reads the folder, and `content.py` says what `terminal.py` and `page.py` show.
`status.py` and `status_view.py` do the same for a job that is running.
"""
