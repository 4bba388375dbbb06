"""A fork server's last import. Without it, a collection in a fork would search and copy all of the server's memory."""

import gc

gc.freeze()
