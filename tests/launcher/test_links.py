import time

from lab.processes import context, wait_until
from vbtrain.launcher.links import Links


def end_when_told(pipe):
    """Be a node whose sending thread is slow, as on a busy machine, and exit straight after closing."""
    entry = {}

    def own_entry():
        time.sleep(0.2)
        return entry

    links = Links("leaver", own_entry, lambda _: None, lambda _: None)
    pipe.send(links.listen("127.0.0.1"))
    pipe.recv()
    entry["error"] = "a file has gone"
    links.close()


def test_a_nodes_last_entry_is_sent_before_it_exits():
    here, there = context.Pipe()
    leaver = context.Process(target=end_when_told, args=[there], daemon=True)
    leaver.start()
    heard, dead = [], []
    links = Links("stayer", dict, heard.append, dead.append)
    links.follow("leaver", ("127.0.0.1", here.recv()))
    wait_until(lambda: heard, "the first entry")
    here.send("end")
    wait_until(lambda: dead, "the node's exit")
    links.close()
    leaver.join()
    assert heard[-1] == {"error": "a file has gone"}
