"""Runs OpenStack Swift's four servers in one process, on loopback, with one replica and no authentication.

Usage: server.py DIRECTORY
"""

import http.client
import logging
import sys
from pathlib import Path

import eventlet
import eventlet.wsgi
from swift.common import ring, utils, wsgi


def main(root: Path) -> None:
    (root / "disk").mkdir(parents=True)
    utils.monkey_patch()
    utils.HASH_PATH_SUFFIX = b"test"
    # Swift would log to syslog.
    utils.logs.ThreadSafeSysLogHandler = lambda **_: logging.StreamHandler()

    def serve(name: str, pipeline: str) -> int:
        config = root / f"{name}.conf"
        config.write_text(
            f"[DEFAULT]\nswift_dir = {root}\ndevices = {root}\nmount_check = false\nlog_level = WARNING\n"
            f"[pipeline:main]\npipeline = {pipeline}\n[filter:slo]\nuse = egg:swift#slo\n"
            f"[app:server]\nuse = egg:swift#{name}\naccount_autocreate = true\nnode_timeout = 60\nconn_timeout = 60\n"
        )
        listener = eventlet.listen(("127.0.0.1", 0))
        app = wsgi.loadapp(str(config))
        options = {
            "protocol": wsgi.SwiftHttpProtocol,
            "log_output": False,
            "capitalize_response_headers": False,
        }
        eventlet.spawn(eventlet.wsgi.server, listener, app, **options)
        return int(listener.getsockname()[1])

    for name in ["account", "container", "object"]:
        builder = ring.RingBuilder(2, 1, 0)
        address = {"ip": "127.0.0.1", "port": serve(name, "server")}
        builder.add_dev(
            {"id": 0, "region": 1, "zone": 1, "weight": 1, "device": "disk", **address}
        )
        builder.rebalance()
        builder.get_ring().save(str(root / f"{name}.ring.gz"))
    port = serve("proxy", "slo server")
    client = http.client.HTTPConnection("127.0.0.1", port)
    client.request("PUT", "/v1/AUTH_test/coldlog-test")
    assert client.getresponse().status == 201
    print(f"ready http://127.0.0.1:{port}/v1/AUTH_test", flush=True)
    eventlet.event.Event().wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
