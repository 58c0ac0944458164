"""The one path of every effect: match, commit, intercept, act, commit."""
