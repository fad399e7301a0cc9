"""The tag `{% cache_fragment KEY VERSION... %}`, which renders its content again only when a version changes.

Django's own `cache` tag would store every version, and would pickle each one. A fragment must not contain an age, which
changes without a new version.
"""

from django import template
from django.template.base import FilterExpression, NodeList, Parser, Token

from gpulse.common.versioned_cache import VersionedCache

register = template.Library()
_MAX_FRAGMENTS = 500  # per tag: ten pages of a list, or the GPUs of sixty nodes


class _CachedFragment(template.Node):
    def __init__(self, nodelist: NodeList, key: FilterExpression, versions: list[FilterExpression]) -> None:
        self.nodelist, self._key, self._versions = nodelist, key, versions
        self._fragments = VersionedCache(_MAX_FRAGMENTS)

    def render(self, context: template.Context) -> str:
        version = [expression.resolve(context) for expression in self._versions]
        return self._fragments.get(self._key.resolve(context), version, lambda: self.nodelist.render(context))


@register.tag
def cache_fragment(parser: Parser, token: Token) -> template.Node:
    key, *versions = map(parser.compile_filter, token.split_contents()[1:])
    nodelist = parser.parse(("endcache_fragment",))
    parser.delete_first_token()
    return _CachedFragment(nodelist, key, versions)
