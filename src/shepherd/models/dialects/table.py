"""Every wire format, by the name of the provider whose own it is."""

from shepherd.models.dialects.base import ClientDialect, Dialect
from shepherd.models.dialects.chat import Chat
from shepherd.models.dialects.gemini import Gemini
from shepherd.models.dialects.messages import Messages
from shepherd.models.dialects.responses import Responses

CLIENT_DIALECTS: dict[str, ClientDialect] = {each.name: each for each in (Chat(), Responses(), Messages())}
DIALECTS: dict[str, Dialect] = {**CLIENT_DIALECTS, Gemini.name: Gemini()}
