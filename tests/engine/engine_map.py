"""Which file of the engine names what of which other, read with Cython's own parser."""

from Cython.Compiler import ExprNodes, Nodes
from Cython.Compiler.TreeFragment import parse_from_strings

FUNCTIONS = (Nodes.CFuncDefNode, Nodes.DefNode)
TYPES = (Nodes.CStructOrUnionDefNode, Nodes.CEnumDefNode, Nodes.CEnumDefItemNode, Nodes.DefNode)
COMPOUND = (Nodes.StatListNode, Nodes.CDefExternNode, Nodes.CompilerDirectivesNode)


def children(node):
    for attribute in node.child_attrs or ():
        child = getattr(node, attribute, None)
        yield from (one for one in (child if isinstance(child, list) else [child]) if isinstance(one, Nodes.Node))
    # These are types that Cython does not count among a node's children.
    for attribute in ("base_type", "base_type_node", "bases"):
        if attribute not in (node.child_attrs or ()) and isinstance(getattr(node, attribute, None), Nodes.Node):
            yield getattr(node, attribute)


def walk(node):
    yield node
    for child in children(node):
        yield from walk(child)


def declared(declarator):
    while not isinstance(declarator, Nodes.CNameDeclaratorNode):
        declarator = declarator.base
    return declarator.name


def definitions(node):
    if isinstance(node, COMPOUND):
        for child in children(node):
            yield from definitions(child)
    elif isinstance(node, Nodes.CClassDefNode):
        yield node.class_name
    elif isinstance(node, (Nodes.CFuncDefNode, Nodes.CTypeDefNode)):
        yield declared(node.declarator)
    elif isinstance(node, Nodes.CVarDefNode):
        yield from map(declared, node.declarators)
    elif isinstance(node, TYPES):
        yield from filter(None, [node.name, *(item.name for item in getattr(node, "items", ()))])


def local_names(function):
    names, shared = set(), set()
    for node in walk(function):
        if isinstance(node, Nodes.CArgDeclNode):
            names.add(declared(node.declarator) or node.base_type.name)  # an argument with no type parses as a type
        elif isinstance(node, Nodes.CVarDefNode):
            names.update(map(declared, node.declarators))
        elif isinstance(node, Nodes.GlobalNode):
            shared.update(node.names)
        for target in [getattr(node, "lhs", None), getattr(node, "target", None), *getattr(node, "lhs_list", ())]:
            for one in target.args if isinstance(target, ExprNodes.SequenceNode) else [target]:
                if isinstance(one, ExprNodes.NameNode):
                    names.add(one.name)
    return names - shared


def uses(node, hidden=frozenset()):
    if isinstance(node, FUNCTIONS):
        hidden = hidden | local_names(node)
    if isinstance(node, (ExprNodes.NameNode, Nodes.CSimpleBaseTypeNode)) and node.name not in hidden:
        yield node.name
    for child in children(node):
        yield from uses(child, hidden)


def references(folder):
    """file -> other file -> the names of that other which it uses. Files are given relative to `folder`."""
    trees = {
        str(path.relative_to(folder)): parse_from_strings("engine", path.read_text()).body
        for path in sorted(folder.rglob("*.pxi"))
    }
    homes = {name: file for file, tree in trees.items() for name in definitions(tree)}
    found = {file: {} for file in trees}
    for file, tree in trees.items():
        for name in uses(tree):
            if homes.get(name, file) != file:
                found[file].setdefault(homes[name], set()).add(name)
    return found


def circles(graph):
    """The sets of two or more files that all lead to each other."""
    reach = {file: set(others) for file, others in graph.items()}
    for middle in graph:
        for file in graph:
            if middle in reach[file]:
                reach[file] |= reach[middle]
    return {frozenset(other for other in reach[file] if file in reach[other]) for file in graph} - {frozenset()}
