"""The wire formats from the server's side: reading a program's requests, and answering them."""
