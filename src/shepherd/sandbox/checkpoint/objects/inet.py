"""TCP and UDP sockets. A connection inside the sandbox is made again, between the same ports and with its unread data.

A connection to the outside cannot be forked. It comes back reset, so that its program does not take it for finished.
One to the command's service is made again, and the request that had no answer yet is sent again for the program.
"""

from __future__ import annotations

import _socket
import os
import struct
import termios

from shepherd.sandbox.checkpoint.abi import SYS
from shepherd.sandbox.checkpoint.objects import sockets
from shepherd.sandbox.checkpoint.objects.context import unread
from shepherd.sandbox.checkpoint.objects.sockets import SOCKET, Socket
from shepherd.sandbox.checkpoint.refusal import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.objects.context import OpenFile, Restoring, Saving
    from shepherd.sandbox.checkpoint.records import Record
    from shepherd.sandbox.helper.messages import Unanswered

FAMILIES = (_socket.AF_INET, _socket.AF_INET6)
_TCP, _IP, _IPV6 = _socket.IPPROTO_TCP, _socket.IPPROTO_IP, _socket.IPPROTO_IPV6
_IP_PKTINFO, _IP_RECVERR = 8, 11
_TCP_REPAIR, _TCP_REPAIR_QUEUE, _SEND_QUEUE, _REPAIR_OFF_QUIETLY = 19, 20, 2, -1
_TCP_OPTIONS = [
    (_TCP, getattr(_socket, f"TCP_{name}"))
    for name in ("NODELAY", "CORK", "KEEPIDLE", "KEEPINTVL", "KEEPCNT", "DEFER_ACCEPT", "USER_TIMEOUT")
]
_FAMILY_OPTIONS = {
    _socket.AF_INET: [(_IP, name) for name in (_socket.IP_TOS, _socket.IP_TTL, _IP_PKTINFO, _IP_RECVERR)],
    _socket.AF_INET6: [(_IPV6, _socket.IPV6_RECVPKTINFO)],
}
_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2, _CLOSE = 1, 4, 5, 7
_CLOSE_WAIT, _LAST_ACK, _LISTEN, _CLOSING = 8, 9, 10, 11
_HAS_SENT_END = (_FIN_WAIT1, _FIN_WAIT2, _LAST_ACK, _CLOSING, _CLOSE)
_HAS_GOT_END = (_CLOSE_WAIT, _LAST_ACK, _CLOSING, _CLOSE)
_INFO = struct.Struct("B27xI88xQQ")
"""Of `struct tcp_info`: the state, a listener's backlog, and the bytes acknowledged and received."""
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_LOOPBACK = {_socket.AF_INET: bytes([127, 0, 0, 1]), _socket.AF_INET6: bytes(15) + b"\1"}
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_SIOCOUTQNSD = 0x894B


def _endpoint(name: str) -> tuple[bytes, int]:
    """An address and port, the same whichever family names them."""
    raw = bytes.fromhex(name)
    host = raw[4:8] if raw[:1] == bytes([_socket.AF_INET]) else raw[8:24].removeprefix(_IPV4_IN_IPV6)
    return host, int.from_bytes(raw[2:4], "big")


def _unsent(socket: Socket, count: int) -> bytes:
    """The end of the send queue, which only TCP's repair mode shows."""
    reuse = socket.getsockopt(SOCKET, _socket.SO_REUSEADDR)
    socket.setsockopt(_TCP, _TCP_REPAIR, 1)
    try:
        socket.setsockopt(_TCP, _TCP_REPAIR_QUEUE, _SEND_QUEUE)
        return socket.recv(2 * count + (1 << 20), _socket.MSG_PEEK | _socket.MSG_DONTWAIT)
    finally:
        socket.setsockopt(_TCP, _TCP_REPAIR_QUEUE, 0)
        socket.setsockopt(_TCP, _TCP_REPAIR, _REPAIR_OFF_QUIETLY)
        socket.setsockopt(SOCKET, _socket.SO_REUSEADDR, reuse)


def _connection(socket: Socket) -> Record:
    """The kernel may still be passing data between two stopped processes, so this reads until nothing has moved."""
    while True:
        before = _INFO.unpack(socket.getsockopt(_TCP, _socket.TCP_INFO, _INFO.size))
        state, _, acknowledged, _ = before
        queued = unread(socket.fileno(), termios.TIOCOUTQ)
        unsent = unread(socket.fileno(), _SIOCOUTQNSD)
        has_end = state in (_FIN_WAIT1, _LAST_ACK, _CLOSING)
        record = {
            "state": state,
            "received": sockets.peek_stream(socket, unread(socket.fileno())).hex(),
            "unsent": _unsent(socket, queued)[-(unsent - has_end) :].hex() if unsent > has_end else "",
            "has_sent": acknowledged + queued > 1,
        }
        if before == _INFO.unpack(socket.getsockopt(_TCP, _socket.TCP_INFO, _INFO.size)):
            return record


def save(file: OpenFile, saving: Saving) -> Record | None:
    if not sockets.is_socket(file, *FAMILIES):
        return None
    with sockets.Borrowed(file.own) as socket:
        if socket.proto not in (_TCP, _socket.IPPROTO_UDP) or socket.type == _socket.SOCK_RAW:
            raise Refusal("it has a socket that is neither TCP nor UDP")
        is_tcp = socket.proto == _TCP
        record = sockets.common(
            file, socket, _FAMILY_OPTIONS[socket.family] + (_TCP_OPTIONS if is_tcp else [])
        )
        record |= {
            "peer_name": sockets.address(socket, SYS.getpeername).hex(),
            "reuse": [
                socket.getsockopt(SOCKET, name) for name in (_socket.SO_REUSEADDR, _socket.SO_REUSEPORT)
            ],
            "only_ipv6": socket.family == _socket.AF_INET6 and socket.getsockopt(_IPV6, _socket.IPV6_V6ONLY),
        }
        if not is_tcp:
            return record | {"has_datagrams": sockets.is_readable(file.own)}
        state, backlog, acknowledged, received = _INFO.unpack(
            socket.getsockopt(_TCP, _socket.TCP_INFO, _INFO.size)
        )
        if state == _LISTEN:
            return record | {"backlog": backlog}
        is_unused = state == _CLOSE and not acknowledged and not received
        if is_unused:
            return record
        record |= _connection(socket)
        if saving.command and leads_to_service(socket, saving.command.service_port):
            if record["received"]:  # The service has gone on since the pause, and a fork must not hear that.
                record |= {"received": "", "state": _ESTABLISHED}
            if (request := saving.command.requests.get(_endpoint(record["name"])[1])) is not None:
                record["request"] = request.decode("latin-1")
        return record


def request_on(socket: Socket, unanswered: Unanswered) -> dict[int, bytes]:
    """By its port, the request on a connection to the service, if both ends agree on how far they have got."""
    state, _, acknowledged, _ = _INFO.unpack(socket.getsockopt(_TCP, _socket.TCP_INFO, _INFO.size))
    sent = acknowledged - 1 + unread(socket.fileno(), termios.TIOCOUTQ)  # The SYN counts as a byte.
    port = _endpoint(sockets.address(socket, SYS.getsockname).hex())[1]
    arrived, request = unanswered.get(port, (None, b""))
    return (
        {port: request} if state == _ESTABLISHED and arrived == sent and not unread(socket.fileno()) else {}
    )


def leads_to_service(socket: Socket, port: int) -> bool:
    peer = sockets.address(socket, SYS.getpeername).hex() if socket.family in FAMILIES else ""
    return bool(peer) and _endpoint(peer) == (_LOOPBACK[_socket.AF_INET], port)


def _peer(record: Record, restoring: Restoring) -> Record | None:
    if not record["peer_name"]:
        return None
    ends = _endpoint(record["peer_name"]), _endpoint(record["name"])
    others = (each for each in restoring.files if "state" in each and each["peer_name"])
    return next(
        (each for each in others if (_endpoint(each["name"]), _endpoint(each["peer_name"])) == ends), None
    )


def rank(record: Record) -> int:
    """Connections borrow their listener's port before it has it."""
    return int("state" not in record)


def _new(record: Record, restoring: Restoring, *, bound: bool = True) -> Socket:
    socket = Socket(record["family"], record["type"])
    restoring.defer(socket.close)
    socket.setsockopt(SOCKET, _socket.SO_REUSEADDR, 1)
    socket.setsockopt(SOCKET, _socket.SO_REUSEPORT, record["reuse"][1])
    if record["family"] == _socket.AF_INET6:
        socket.setsockopt(_IPV6, _socket.IPV6_V6ONLY, record["only_ipv6"])
    if bound and (port := _endpoint(record["name"])[1]):
        try:
            with restoring.helper:
                sockets.bind(socket, bytes.fromhex(record["name"]))
        except OSError as error:
            raise Refusal(f"its port {port} cannot be bound: {error.strerror}") from None
    return socket


def _pair(record: Record, peer: Record | None, restoring: Restoring) -> tuple[Socket, Socket]:
    """Without a `peer`, between any two ports of the loopback."""
    listener = _new(record, restoring, bound=peer is not None)
    if peer is None:
        host = _LOOPBACK[record["family"]]
        padding = (bytes(2), bytes(8)) if len(host) == 4 else (bytes(6), bytes(4))
        sockets.bind(listener, struct.pack("H", record["family"]) + padding[0] + host + padding[1])
    listener.listen(1)
    other = _new(peer or record, restoring, bound=peer is not None)
    sockets.connect(
        other, bytes.fromhex(peer["peer_name"]) if peer else sockets.address(listener, SYS.getsockname)
    )
    own = sockets.accept(listener)
    restoring.defer(own.close)
    listener.close()
    return own, other


def _is_waiting(record: Record, restoring: Restoring) -> bool:
    """Whether it has connected to a listener of the sandbox's that has not accepted it, and has sent nothing."""
    if record["state"] != _ESTABLISHED or record["has_sent"] or record["received"]:
        return False
    host, port = _endpoint(record["peer_name"])
    names = (_endpoint(each["name"]) for each in restoring.files if "backlog" in each and "reuse" in each)
    is_local = host in _LOOPBACK.values()
    return any(port == own_port and (host == own or (is_local and not any(own))) for own, own_port in names)


def _to_service(record: Record, restoring: Restoring) -> Socket:
    socket = _new(record, restoring)
    sockets.connect(socket, bytes.fromhex(record["peer_name"]))
    restoring.undo(
        lambda: socket.setsockopt(SOCKET, _socket.SO_LINGER, _RESET_ON_CLOSE)
    )  # That frees its port.
    restoring.on_success.append(lambda: sockets.send_all(socket, record["request"].encode("latin-1")))
    return socket


def _connected(record: Record, restoring: Restoring) -> Socket:
    if "request" in record:
        return _to_service(record, restoring)
    peer = _peer(record, restoring)
    if peer is None and _is_waiting(record, restoring):
        waiting = _new(record, restoring)
        restoring.later.append(lambda: sockets.connect(waiting, bytes.fromhex(record["peer_name"])))
        return waiting
    own, other = _pair(record, peer, restoring)
    sockets.fill(other, [bytes.fromhex(record["received"] + (peer["unsent"] if peer else ""))])
    if peer is not None:
        sockets.fill(own, [bytes.fromhex(peer["received"] + record["unsent"])])
        restoring.made["connection", id(peer)] = other.fileno()
    for socket, end in ((own, record), (other, peer)):
        if end and end["state"] in _HAS_SENT_END:
            socket.shutdown(_socket.SHUT_WR)
    if peer is None and record["state"] not in _HAS_GOT_END:
        other.setsockopt(SOCKET, _socket.SO_LINGER, _RESET_ON_CLOSE)
        restoring.losses.append(f"its connection to {_shown(record['peer_name'])} is reset")
    return own


def _shown(name: str) -> str:
    if not name:
        return "the outside"
    host, port = _endpoint(name)
    return f"{_socket.inet_ntop(FAMILIES[len(host) > 4], host)} port {port}"


def create(record: Record, restoring: Restoring) -> int:
    fd = restoring.made.get(("connection", id(record)))
    if fd is None and "state" in record:
        fd = _connected(record, restoring).fileno()
    elif fd is None:
        socket = _new(record, restoring)
        if "backlog" in record:
            socket.listen(record["backlog"])
        elif record["peer_name"]:
            sockets.connect(socket, bytes.fromhex(record["peer_name"]))
        if record.get("has_datagrams"):
            restoring.losses.append(
                f"the unread datagrams of its port {_endpoint(record['name'])[1]} are lost"
            )
        fd = socket.fileno()

    def finish() -> None:
        with sockets.Borrowed(fd) as socket:
            socket.setsockopt(SOCKET, _socket.SO_REUSEADDR, record["reuse"][0])
            sockets.configure(socket, record)

    restoring.later.append(finish)
    return os.dup(fd)
