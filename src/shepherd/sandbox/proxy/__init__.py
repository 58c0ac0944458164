"""The way out of a sandbox to the hosts that the user allows. It runs outside, in the user's process."""
