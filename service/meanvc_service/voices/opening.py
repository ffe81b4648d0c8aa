"""Opens the store that the settings name."""

from meanvc_service.settings import Settings
from meanvc_service.voices.sqlite import SqliteStore
from meanvc_service.voices.store import VoiceStore


async def open_store(settings: Settings, to_read: bool = False) -> VoiceStore:
    """A store that is only read is not changed, and need not be fit to keep voices."""
    if settings.redis_url is None:
        return await SqliteStore.open(settings.data_dir, to_read)
    from meanvc_service.voices.redis import RedisStore  # slow to import, and often not needed

    return await RedisStore.open(str(settings.redis_url), settings.redis_durable, to_read)
