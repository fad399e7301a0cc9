"""`{% keep KEY VERSION... %}`: a piece of a template that is rendered again only when a version differs."""

from django import template
from django.template.base import FilterExpression, NodeList, Parser, Token

from gpulse.common.versioned_cache import VersionedCache

register = template.Library()
_MAX_FRAGMENTS = 500  # of one tag: ten pages of a list, or the cards of sixty nodes


class _CachedFragment(template.Node):
    """Django's `cache` tag would keep every version, and pickles each. The piece must hold no age."""

    def __init__(self, inside: NodeList, key: FilterExpression, versions: list[FilterExpression]) -> None:
        self.nodelist, self._key, self._versions = inside, key, versions
        self._pieces = VersionedCache(_MAX_FRAGMENTS)

    def render(self, context: template.Context) -> str:
        version = [one.resolve(context) for one in self._versions]
        return self._pieces.get(self._key.resolve(context), version, lambda: self.nodelist.render(context))


@register.tag
def keep(parser: Parser, token: Token) -> template.Node:
    key, *versions = map(parser.compile_filter, token.split_contents()[1:])
    inside = parser.parse(("endkeep",))
    parser.delete_first_token()
    return _CachedFragment(inside, key, versions)
