"""Every rank streams its samples over a connection with no timeout. One rank's server stops
in the middle of a record without closing, and the others time out in their all-reduce."""

import socket
import threading

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [r"download_goes_quiet\.py|socket"],
    "source": "https://github.com/pytorch/torchtitan/issues/3338",
}

RECORD = 8 * WIDTH


def serve(connection, length):
    connection.sendall(bytes(index % 251 for index in range(length)))


def records(connection):
    with connection.makefile("rb") as stream:
        for _ in range(200):
            record = bytearray(stream.read(RECORD))
            yield torch.frombuffer(record, dtype=torch.uint8).view(8, WIDTH) / 255


job.start()
model, optimizer = job.build()
server, client = socket.socketpair()
length = 60 * RECORD + 19 if RANK == FAULTY else 200 * RECORD
threading.Thread(target=serve, args=(server, length), daemon=True).start()
for inputs in records(client):
    job.step(model, optimizer, inputs)
job.finish()
