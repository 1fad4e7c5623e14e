"""torchrun for two processes, with nothing listening beyond loopback. Run it with a script and its arguments."""

import os
import socket
import sys

from torch.distributed import TCPStore, run

os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
os.environ["RES_OPTIONS"] = "attempts:0"  # or, for its logs, it asks the name server what loopback is called
# torchrun's own store would listen on every interface. It shares one that its process already has on the port.
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
