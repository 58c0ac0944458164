"""Each kind of kernel state comes back in forks, in forks of those, and is left alone in the original.

A warning is an error here, so a process that started again would fail its test.
"""

import pytest
from helpers import out
from live import ask, revival, start

CASES = {
    "memory": (
        "big = bytearray(os.urandom(1 << 20)) * 9; import zlib; crc = zlib.crc32(big)",
        "same = zlib.crc32(big) == crc; big[:] = bytes(len(big)); same",
        True,
    ),
    "pages that are given back read as zeros": (
        "m = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE); m.write(b'x' * len(m))",
        "m.madvise(mmap.MADV_DONTNEED, 4096, 4096); m[4095:4097], m[8191:8193]",
        (b"x\0", b"\0x"),
    ),
    "a mapping that grows": (
        "m = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE); m.write(b'x' * (5 << 20))",
        "m.resize(64 << 20); m[0], m[-1]",
        (120, 0),
    ),
    "a deep stack": (
        "import json; sys.setrecursionlimit(10**6)",
        "len(json.loads('[' * 900 + ']' * 900))",
        1,
    ),
    "private pages of a file": (
        "open('f', 'wb').write(b'a' * 8192); m = mmap.mmap(os.open('f', os.O_RDWR), 0, mmap.MAP_PRIVATE); m[0] = 98",
        "m[:2], m[-1], open('f').read(1)",
        (b"ba", 97, "a"),
    ),
    "a shared file": (
        "open('f', 'wb').write(b'aaaa'); m = mmap.mmap(os.open('f', os.O_RDWR), 0); m[0] = 98",
        "m[1] += 2; open('f').read()",
        "bcaa",
    ),
    "a deleted file that is mapped": (
        "open('f', 'wb').write(b'a' * 5000); m = mmap.mmap(os.open('f', 0), 0, mmap.MAP_PRIVATE); os.unlink('f')",
        "m[-2:]",
        b"aa",
    ),
    "threads": (
        """
        import queue
        asked, said, local = queue.Queue(), queue.Queue(), threading.local()
        def work(n):
            local.n, tid = n, threading.get_native_id()
            asked.get()
            said.put((local.n, tid == threading.get_native_id()))
        workers = [threading.Thread(target=work, args=(n,)) for n in range(3)]
        for each in workers: each.start()
        """,
        "[asked.put(0) for _ in workers]; [each.join() for each in workers]; sorted(said.get() for _ in workers)",
        [(0, True), (1, True), (2, True)],
    ),
    "pids, groups and sessions": (
        """
        ways = {}, {"process_group": 0}, {"start_new_session": True}
        children = [subprocess.Popen(["sleep", "99"], **how) for how in ways]
        children.append(subprocess.Popen(["sleep", "99"], process_group=children[1].pid))
        children.pop(1).kill(); os.wait()
        ids = lambda: [(os.getpgid(p), os.getsid(p)) for p in (os.getpid(), *(each.pid for each in children))]
        before = ids()
        """,
        "same = ids() == before; [each.terminate() for each in children]; same, [each.wait() for each in children]",
        (True, [-15] * 3),
    ),
    "zombies": (
        """
        children = [subprocess.Popen(["sh", "-c", end]) for end in ("exit 7", "kill -9 $$", "kill -HUP $$")]
        [os.waitid(os.P_PID, each.pid, os.WEXITED | os.WNOWAIT) for each in children]; None
        """,
        "[each.wait() for each in children]",
        [7, -9, -1],
    ),
    "a zombie whose group's leader has gone": (
        """
        leader = subprocess.Popen(["sleep", "99"], process_group=0)
        child = subprocess.Popen(["true"], process_group=leader.pid)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT); leader.kill(); leader.wait()
        """,
        "os.getpgid(child.pid) == leader.pid, child.wait()",
        (True, 0),
    ),
    "a stopped child": (
        "child = subprocess.Popen(['sleep', '99']); child.send_signal(signal.SIGSTOP); "
        "os.waitpid(child.pid, os.WUNTRACED)",
        """
        while "stopped" not in open(f"/proc/{child.pid}/status").read(): pass
        child.terminate(); child.send_signal(signal.SIGCONT); child.wait()
        """,
        -15,
    ),
    "signals": (
        """
        heard = []
        signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
        signal.signal(signal.SIGTRAP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGRTMIN})
        os.kill(os.getpid(), signal.SIGUSR1); signal.raise_signal(signal.SIGRTMIN); signal.raise_signal(signal.SIGRTMIN)
        """,
        """
        signal.raise_signal(signal.SIGTRAP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGUSR1})
        heard, [signal.sigtimedwait({signal.SIGRTMIN}, 0) is not None for _ in range(3)]
        """,
        ([10], [True, True, False]),
    ),
    "timers": (
        """
        signal.setitimer(signal.ITIMER_REAL, 900, 7)
        ids, setting = [ctypes.c_int() for _ in range(3)], ctypes.create_string_buffer(struct.pack("4q", 5, 0, 800, 0))
        for each in ids: libc.syscall(222, 1, None, ctypes.byref(each))
        libc.syscall(226, ids[1]); libc.syscall(223, ids[2], 0, setting, None)
        timer = libc.timerfd_create(1, 0); libc.timerfd_settime(timer, 0, setting, None)
        fired = libc.timerfd_create(1, 0); libc.timerfd_settime(fired, 0, struct.pack("4q", 0, 0, 0, 1), None)
        """,
        """
        left, interval = signal.getitimer(signal.ITIMER_REAL)
        def read(get):
            get(); interval, _, left, _ = struct.unpack_from("4q", setting); return interval, 700 < left < 800
        posix, fd = read(lambda: libc.syscall(224, ids[2], setting)), read(lambda: libc.timerfd_gettime(timer, setting))
        800 < left < 900, interval, posix, fd, libc.syscall(224, ids[1], setting), os.read(fired, 8)[0]
        """,
        (True, 7, (5, True), (5, True), -1, 1),
    ),
    "files and offsets": (
        """
        open("f", "w").write("abcdef"); one = os.open("f", os.O_RDONLY)
        twin, other = os.dup2(one, 900), os.open("f", os.O_RDWR)
        log = os.open("f", os.O_WRONLY | os.O_APPEND); os.read(one, 2); directory = os.open("src", os.O_RDONLY)
        """,
        """
        os.write(log, b"g")
        inheritable = map(os.get_inheritable, (one, twin))
        os.read(twin, 1), os.read(one, 9), os.read(other, 1), os.listdir(directory), *inheritable
        """,
        (b"c", b"defg", b"a", ["app.py"], False, True),
    ),
    "deleted files and memfds": (
        """
        gone = os.open("f", os.O_RDWR | os.O_CREAT); os.unlink("f"); os.write(gone, b"gone")
        os.pwrite(gone, b"far", 1 << 30)
        sealed = libc.memfd_create(b"m", 2); os.write(sealed, b"sealed"); fcntl.fcntl(sealed, 1033, 8)
        """,
        "os.write(gone, b'!'); "
        "os.pread(gone, 6, 0), os.pread(gone, 9, 1 << 30), os.pread(sealed, 9, 0), libc.write(sealed, b'x', 1)",
        (b"gone!\0", b"far", b"sealed", -1),
    ),
    "files of /proc, and pidfds": (
        "own = open('/proc/self/stat'); child = subprocess.Popen(['sleep', '99']); "
        "pidfd = libc.syscall(434, child.pid, 0)",
        "libc.syscall(424, pidfd, 15, None, 0); int(own.read().split()[0]) == os.getpid(), child.wait()",
        (True, -15),
    ),
    "locks": (
        """
        whole, part = open("a", "w"), open("b", "w"); fcntl.flock(whole, fcntl.LOCK_EX)
        fcntl.lockf(part, fcntl.LOCK_EX, 5, 10)
        def gets(code):
            return not subprocess.run([sys.executable, "-Sc", f"from fcntl import *; {code}"]).returncode
        """,
        "gets('flock(open(\"a\"), LOCK_SH | LOCK_NB)'), "
        "[gets(f'lockf(open(\"b\"), LOCK_SH | LOCK_NB, 1, {n})') for n in (9, 10, 14, 15)]",
        (False, [True, False, False, True]),
    ),
    "pipes and FIFOs": (
        """
        reader, writer = os.pipe(); fcntl.fcntl(writer, 1031, 1 << 18); os.write(writer, b"x" * 100000)
        ended, closed = os.pipe(); os.write(closed, b"last"); os.close(closed)
        os.mkfifo("fifo"); fifo = os.open("fifo", os.O_RDWR); os.write(fifo, b"one")
        """,
        """
        os.write(writer, b"y"); os.system("printf two > fifo"); print("x" * 200000, flush=True)
        len(os.read(reader, 1 << 20)), os.read(ended, 9), os.read(ended, 9), os.read(fifo, 9)
        """,
        (100001, b"last", b"", b"onetwo"),
    ),
    "terminals": (
        """
        unused, (master, slave) = os.openpty(), os.openpty(); [os.close(each) for each in unused]
        termios.tcsetwinsize(master, (11, 77)); os.write(master, b"line\\nhal"); time.sleep(0.05)
        os.write(slave, b"out\\n")
        """,
        """
        os.write(master, b"f\\n"); typed, shown = [os.read(slave, 99), os.read(slave, 99)], b""
        while not shown.endswith(b"f\\r\\n"): shown += os.read(master, 99)
        os.ttyname(slave), tuple(termios.tcgetwinsize(slave)), typed, shown
        """,
        ("/dev/pts/1", (11, 77), [b"line\n", b"half\n"], b"line\r\nhalout\r\nf\r\n"),
    ),
    "epoll, eventfd and signalfd": (
        """
        poller, event, (reader, writer) = select.epoll(), os.eventfd(5), os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
        signals = libc.signalfd(-1, struct.pack("Q120x", 1 << 11), 0)
        for each in (event, reader, signals): poller.register(each, select.EPOLLIN)
        moved = os.dup(reader); os.close(reader)
        """,
        """
        ready = lambda: {fd for fd, _ in poller.poll(0)}
        first = ready() == {event}; os.write(writer, b"x"); os.kill(os.getpid(), signal.SIGUSR2)
        first, ready() == {event, reader, signals}, os.eventfd_read(event), os.read(signals, 128)[0]
        """,
        (True, True, 5, 12),
    ),
    "inotify": (
        """
        watcher = libc.inotify_init()
        libc.inotify_rm_watch(watcher, libc.inotify_add_watch(watcher, b".", 2)); os.read(watcher, 99)
        watches = [libc.inotify_add_watch(watcher, path, mask) for path, mask in ((b"src", 0x100), (b"README", 2))]
        open("README", "a").write("x"); os.read(watcher, 99)
        """,
        "open('src/new', 'w').close(); first = os.read(watcher, 99); open('README', 'a').write('x'); "
        "first[0], first[16:19], os.read(watcher, 99)[0]",
        (2, b"new", 3),
    ),
    "shared memory": (
        """
        anonymous, (wait, go) = mmap.mmap(-1, 1 << 30), os.pipe(); anonymous[-1] = 1
        named = os.open("/dev/shm/named", os.O_RDWR | os.O_CREAT); os.write(named, b"abc"); view = mmap.mmap(named, 0)
        libc.shmat.restype = ctypes.c_void_p; libc.shmctl(libc.shmget(0, 99, 0o600), 0, None)
        segment = libc.shmget(42, 5000, 0o1600)
        cell = ctypes.c_char.from_address(libc.shmat(segment, None, 0) + 4999); cell.value = b"1"
        if (child := os.fork()) == 0:
            _connection.close(); os.read(wait, 1); anonymous[-1] += 1; view[0] += 1
            cell.value = bytes([cell.value[0] + 1]); os._exit(0)
        """,
        "os.write(go, b'x'); os.wait(); "
        "anonymous[-1], open('/dev/shm/named').read(), cell.value, libc.shmget(42, 0, 0) == segment",
        (2, "bbc", b"2", True),
    ),
    "Unix sockets": (
        """
        def unix(): return socket.socket(socket.AF_UNIX)
        listener, hidden, client, waiting = unix(), unix(), unix(), unix()
        listener.bind("src/s"); os.chmod("src/s", 0o640); listener.listen(); hidden.bind("\\0hidden"); hidden.listen()
        client.connect("src/s"); served = listener.accept()[0]; client.send(b"up"); served.send(b"down")
        served.shutdown(socket.SHUT_WR)
        one, two = socket.socketpair(type=socket.SOCK_DGRAM); one.send(b"a"); one.send(b"b"); waiting.connect("src/s")
        left, closed = socket.socketpair(); closed.send(b"bye"); closed.close()
        """,
        """
        unix().connect("\\0hidden"); waiting.send(b"late")
        queued = [each.recv(9) for each in (served, client, client, two, two, left, left, listener.accept()[0])]
        queued, served.getsockname(), os.stat("src/s").st_mode & 0o777, unix().connect("src/s")
        """,
        ([b"up", b"down", b"", b"a", b"b", b"bye", b"", b"late"], "src/s", 0o640, None),
    ),
    "TCP and UDP": (
        """
        listener = socket.create_server(("", 7100)); connect = lambda: socket.create_connection(("127.0.0.1", 7100))
        client = connect(); served = listener.accept()[0]; client.setsockopt(6, socket.TCP_NODELAY, 1)
        served.send(b"down")
        data = os.urandom(1 << 20); client.sendall(data); ports = client.getsockname(), client.getpeername()
        half = connect(); other = listener.accept()[0]; half.send(b"last"); half.shutdown(socket.SHUT_WR)
        waiting = connect()
        udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(("127.0.0.1", 7100))
        """,
        """
        waiting.send(b"late"); other.send(b"back"); udp.sendto(b"udp", udp.getsockname())
        queued = [each.recv(9) for each in (client, other, other, half, listener.accept()[0], udp)]
        same = served.recv(len(data), socket.MSG_WAITALL) == data, ports == (served.getpeername(), served.getsockname())
        queued, same, client.getsockopt(6, socket.TCP_NODELAY)
        """,
        ([b"down", b"last", b"", b"back", b"late", b"udp"], (True, True), 1),
    ),
    "attributes": (
        """
        os.chdir("src"); os.umask(0o027); os.nice(3); resource.setrlimit(resource.RLIMIT_NOFILE, (50, 60))
        libc.prctl(15, b"renamed"); libc.prctl(65, 1, 0, 0, 0); os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        texts = lambda: [open(f"/proc/self/{name}").read() for name in ("cmdline", "environ", "comm")]
        own = lambda: [os.readlink("/proc/self/exe"), os.nice(0), texts()]
        before = own(); libc.prctl(4, 0)
        """,
        """
        hidden = not libc.prctl(3); libc.prctl(4, 1)
        limit, cpus = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.sched_getaffinity(0))
        os.listdir(), os.umask(0), limit, own() == before, libc.prctl(66, 0, 0, 0, 0), hidden, cpus
        """,
        (["app.py"], 0o027, (50, 60), True, 1, True, 1),
    ),
    "a deleted directory": ("os.mkdir('d'); os.chdir('d'); os.rmdir('../d')", "os.stat('.').st_nlink", 0),
}


@pytest.mark.parametrize(("setup", "check", "expected"), CASES.values(), ids=CASES)
async def test_it_comes_back(root, setup, check, expected):
    await start(root)
    await ask(root, setup)
    first, second = await root.fork(), await root.fork()
    await out(second, "true")
    assert revival(second).restored == revival(second).commands
    third = await second.fork()
    for scope in (first, third, second, root):
        assert await ask(scope, check) == expected, scope.name
