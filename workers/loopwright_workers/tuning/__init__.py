"""The tuning loop. It knows no store: a `report.Reporter` hears of every trial and every winner.

`loop` decides what to try and when, `contest` decides which kernel is the best, and `supply` keeps both fed.
"""
