"""Moving commits between stores."""
