from vbtrain.launch.supervisor import Supervisor

PeerSupervisor = Supervisor
