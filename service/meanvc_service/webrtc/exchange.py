"""Answers offers, and owns the calls that come of them."""

import asyncio
import gc
import re
import secrets
import time
from contextlib import AsyncExitStack
from ipaddress import IPv4Address, IPv6Address, ip_address

from aiortc import RTCIceServer, RTCSessionDescription

from meanvc_core.errors import BadRequestError
from meanvc_service.access import tokens
from meanvc_service.access.tenants import Caller
from meanvc_service.messages import Conversion
from meanvc_service.service import Service
from meanvc_service.session import call_name
from meanvc_service.settings import Settings, is_loopback
from meanvc_service.webrtc import internals
from meanvc_service.webrtc.call import Call
from meanvc_service.webrtc.offer import vetted
from meanvc_service.webrtc.peer import Peer

CALL, HANG_UP_SECONDS = "c1", 60


class Exchange:
    def __init__(self, service: Service) -> None:
        self._service = service
        if address := service.settings.webrtc_address:
            internals.bind_udp(str(address), range(1)).close()  # a mistake shows at start
        self._ice_servers = [
            RTCIceServer(server.urls, server.username, server.credential)
            for server in service.settings.ice_servers
        ]
        self._replica = secrets.token_hex(8)
        self._calls: dict[str, tuple[Call, asyncio.Task[None]]] = {}

    async def answer(
        self, offer: str, conversion: Conversion, caller: Caller, sender: str
    ) -> tuple[str, str]:
        """The answer's SDP, and the secret that ends the call. `sender` is the client's address."""
        network = _network(self._service.settings)
        offer = vetted(offer, lambda address: self._may_contact(address, sender, network))
        setup = await self._service.set_up(caller, conversion)
        async with AsyncExitStack() as stack:
            peer = Peer(network, self._ice_servers)
            stack.push_async_callback(peer.connection.close)
            try:
                await peer.set_remote(RTCSessionDescription(offer, "offer"))
            except Exception as error:  # aiortc checks an offer with assertions, among others
                raise BadRequestError(f"The offer cannot be answered: {error!s:.200}") from error
            session, stream = stack.enter_context(
                self._service.open_stream(
                    caller, "webrtc", conversion.voice, setup, peer.codec.rate
                )
            )
            call = Call(peer, self._service, session, stream)
            await peer.connection.setLocalDescription(await peer.connection.createAnswer())
            # Signed, so that any replica can tell whose call it names.
            secret = tokens.sign(f"{CALL}.{self._replica}.{session.id}", caller.key)
            self._calls[secret] = (
                call,
                asyncio.create_task(self._run(secret, call, stack.pop_all())),
            )
        return peer.connection.localDescription.sdp, secret

    async def hang_up(self, secret: str, caller: Caller | None) -> bool:
        """False if there is no such call. A caller who has a key must be the call's tenant."""
        if secret in self._calls:
            call, task = self._calls[secret]
            if caller and caller.tenant is not call.session.caller.tenant:
                return False
            call.hang_up()
            await asyncio.wait([task])
            return True
        signer = self._service.keyring.signer_of(secret)
        if not signer or (caller and caller.tenant is not signer.tenant):
            return False
        kind, replica, stream_id, _ = secret.split(".")
        if kind != CALL or replica == self._replica or not re.fullmatch("[0-9a-f]{32}", stream_id):
            return False
        # A tenant can sign anything, so its word counts only for its own calls, and at its rate.
        signer.tenant.count_request(time.monotonic(), by_key=False)
        await self._service.store.end(call_name(signer.tenant, stream_id), HANG_UP_SECONDS)
        return True

    async def aclose(self) -> None:
        await asyncio.gather(*(self.hang_up(secret, None) for secret in list(self._calls)))

    async def _run(self, secret: str, call: Call, resources: AsyncExitStack) -> None:
        try:
            async with resources:
                await call.run()
        finally:
            del self._calls[secret]
            # aiortc's objects form cycles around buffers that the collector takes to be small.
            # Collecting after each call keeps the pause too short to hold up the others.
            asyncio.get_running_loop().call_soon(gc.collect)

    def _may_contact(
        self, address: IPv4Address | IPv6Address, sender: str, network: internals.Network
    ) -> bool:
        """Whether to send connectivity checks to an address that a caller only claims."""
        if address.is_loopback:
            return all(map(is_loopback, network.addresses))
        # Behind NAT or a relay, a caller's checks get in only after ours have gone out.
        public = address.is_global and not address.is_multicast
        return str(address) == sender or (public and bool(self._ice_servers))


def _network(settings: Settings) -> internals.Network:
    host = str(settings.webrtc_address or settings.host)
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else host)
        addresses = internals.machine_addresses() if address.is_unspecified else [str(address)]
    except ValueError:  # a host name
        addresses = internals.machine_addresses()
    advertised = settings.webrtc_public_address
    if advertised:
        addresses = [a for a in addresses if ip_address(a).version == advertised.version]
    return internals.Network(addresses, settings.udp_ports, str(advertised or ""))
