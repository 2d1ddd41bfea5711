"""HTTP for every client in the library. Each file imports only from those above it here.

- `sse`, `wire`: server-sent events and HTTP/1.1 as bytes, with no I/O.
- `watchdog`: deadlines for the many waits of one stream.
- `targets`: checks on the URL and the headers that a user gives.
- `secrets`: keeping a request's keys out of errors and logs.
- `log`: requests and responses as a log shows them.
- `closing`: reading and leaving a response of httpx2's own.
- `tcp`: the socket under a direct connection.
- `direct`, `proxies`: the two kinds of *line*, which is one connection to one server.
- `pool`: the lines that wait for their next request.
- `transport`: an httpx2 transport that takes a line for each request, and gives it back.
- `exchange`: one request and its response, which is what the rest of the library calls.
"""
