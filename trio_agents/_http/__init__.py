"""HTTP for every client in the library. Each file imports only from those above it here.

- `sse`, `wire`: server-sent events and HTTP/1.1 as bytes, with no I/O.
- `secrets`: keeping a request's keys out of errors and logs.
- `proxies`: which proxy the environment names for a URL.
- `connection`: a *line*, which is one connection to one server, direct or through a proxy.
- `pool`: the idle lines, and an httpx2 transport that takes one for each request.
- `exchange`: sending one request, by that transport or by the application's own client.
- `server`: a URL with its headers and limits, which is what the rest of the library calls.
"""
